"""Endless data: a Redis stream, a folder into which files keep arriving, or a `Source` that has `poll`."""
