"""Lets a call send each of its keys once. numba is imported only for a call that needs this."""

from typing import TYPE_CHECKING

import numpy as np

from paceline.tables.sparse.keys import Keys

if TYPE_CHECKING:
    from paceline.tables.sparse.merging import DistinctKeys

_SAMPLE = 512
_LEAST_KEYS = 4 * _SAMPLE
_LEAST_REPEATS = _SAMPLE // 32
"""Keys that are equally likely have this many in a sample if each comes about twice in a batch of 16,384."""


def distinct_if_repeated(keys: Keys) -> "DistinctKeys | None":
    """It first looks at a sample, so that keys that seldom repeat pay next to nothing."""
    if len(keys) < _LEAST_KEYS:
        return None
    sample = np.sort(keys[:: len(keys) // _SAMPLE | 1])
    if np.count_nonzero(sample[1:] == sample[:-1]) < _LEAST_REPEATS:
        return None
    from paceline.tables.sparse.merging import distinct_keys

    return distinct_keys(np.require(keys, requirements=["C", "W"]))
