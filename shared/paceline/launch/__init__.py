"""Starts and supervises a job's processes, here or through a scheduler."""
