"""The order of records and batches, and a position in it."""
