"""A trainer for each mode of training."""
