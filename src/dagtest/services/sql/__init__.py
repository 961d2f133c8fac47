"""What the stand-ins for SQL databases share."""
