"""Stops the connections that DAG code, or a process that it starts, tries to open."""
