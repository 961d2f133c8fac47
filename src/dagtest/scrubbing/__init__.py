"""Keeps secrets out of recordings, reports and messages."""
