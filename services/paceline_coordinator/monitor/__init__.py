"""Watches the job for the dashboard. No step waits for any of it."""
