"""Blocks of events, the ledger that joins them, windows and quantiles. NumPy and numba only."""
