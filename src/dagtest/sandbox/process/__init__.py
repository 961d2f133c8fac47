"""Gives each task what a worker's process would keep to itself, although all tasks share one."""
