"""Measure what a policy keeps, and what a real model then answers."""
