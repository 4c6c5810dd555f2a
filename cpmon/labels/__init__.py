"""Decides how each label counts: its weight, whether it may teach, and whether it is evidence."""
