"""Findings about a DAG repository, made without running a task."""
