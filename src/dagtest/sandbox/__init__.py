"""What keeps DAG code away from the real clock, network, files and process."""
