"""The `dagtest` command."""
