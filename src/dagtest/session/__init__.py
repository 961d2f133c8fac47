"""One project in one process: what a test starts with, and what is undone after it."""
