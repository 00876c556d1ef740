"""The core: items, formats, counting, the builder and the ledger."""
