"""The built-in scores, one to a file."""
