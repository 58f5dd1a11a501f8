"""Runs one machine's part of a job: as its head, or as a worker node that has joined the head."""
