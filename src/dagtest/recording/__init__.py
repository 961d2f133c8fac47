"""HTTP recordings: the file format, matching and scrubbing."""
