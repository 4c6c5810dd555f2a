"""The formats of inference loggers, one in each file."""
