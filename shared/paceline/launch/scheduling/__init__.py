"""Checks a job, submits it to a scheduler, and follows it there."""
