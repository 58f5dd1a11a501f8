"""`Training`: the promise for a script that has its own loop."""
