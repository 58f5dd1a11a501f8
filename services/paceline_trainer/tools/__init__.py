"""The commands that use a run's model with no running job."""
