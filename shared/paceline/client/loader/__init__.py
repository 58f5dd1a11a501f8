"""`Loader` and `Dataset`."""
