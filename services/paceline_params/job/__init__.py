"""A shard that a job's coordinator directs."""
