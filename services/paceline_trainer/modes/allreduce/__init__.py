"""The trainer of `allreduce` mode."""
