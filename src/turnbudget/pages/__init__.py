"""Self-contained HTML pages: the explorer, and reports on ledgers and evals."""
