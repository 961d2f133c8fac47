"""Stand-ins for the world outside a DAG, one file or folder each."""
