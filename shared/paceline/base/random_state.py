"""The global generators of `random`, numpy and, if it is loaded, torch."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """For work that seeds them, in a process that is the user's."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            restore.callback(torch.default_generator.set_state, torch.default_generator.get_state())
        yield
