"""Keeps the garbage collector from scanning torch's objects again and again."""

import gc

_USUAL = gc.get_threshold()


def begin_imports() -> None:
    """Collections would take a sixth of their time."""
    gc.set_threshold(100_000)


def end_imports() -> None:
    gc.set_threshold(*_USUAL)
    gc.freeze()  # A full collection would stall a step.
