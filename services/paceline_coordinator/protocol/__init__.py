"""The coordinator's decisions, as state machines with no I/O."""
