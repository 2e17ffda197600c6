"""A file for each scheduler. `cluster.scheduler` finds them, and says what they must answer."""
