"""What stands behind every method: the coverage guard, the audit of issued sets, and its alarms."""
