"""Where a job can be submitted."""
