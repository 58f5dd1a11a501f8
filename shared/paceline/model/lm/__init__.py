"""The `lm` recipe."""
