"""Finds a split's files and cuts them into units, and later checks that they are still the same."""
