"""From users' rows and files to the engine's events."""
