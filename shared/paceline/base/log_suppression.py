"""Holds back warnings for a while, and leaves the caller's logging as it was."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suppress_warnings(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    before = logger.level
    logger.setLevel(max(before, logging.ERROR))
    try:
        yield
    finally:
        if before < logging.ERROR:  # Else another thread may have come first, and will restore it.
            logger.setLevel(before)
