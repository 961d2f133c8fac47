"""HTTP, replayed from recordings or recorded from the real service."""
