"""Replay recorded agent runs under each policy, and score what the model would have been sent."""
