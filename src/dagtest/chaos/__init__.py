"""Finds the faults that no test asks about, by playing tests again with disturbed runs or changed DAGs."""
