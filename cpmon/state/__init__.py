"""Saved state: its file format, and the migrations from earlier ones."""
