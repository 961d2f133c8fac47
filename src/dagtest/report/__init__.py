"""Output made from plain data: terminal text, coverage, HTML and diffs."""
