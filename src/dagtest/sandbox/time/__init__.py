"""The virtual clock, and tasks that take turns on it."""
