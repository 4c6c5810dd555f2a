"""Watches the issued sets: counters, observers, incidents, and the summary that people read."""
