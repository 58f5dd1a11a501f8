"""Sums over repeated keys. They are taken in order, so a key's sum is the same whatever keys lie between."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.tables.sparse import kernels
from paceline.tables.sparse.gradients import RowGradients
from paceline.tables.sparse.keys import Floats, Indices, Keys


class Chains(NamedTuple):
    firsts: Indices
    """Where each distinct key first comes."""
    later: Indices
    """For each entry, the next one with its key, or -1."""


class DistinctKeys(NamedTuple):
    keys: Keys
    """In the order of their first coming."""
    places: Indices
    """For each entry, the place of its key."""

    def add_up(self, entries: Floats) -> Floats:
        sums = np.zeros((len(self.keys), *entries.shape[1:]), np.float32)
        rows = kernels.read_only(entries).reshape(len(self.places), -1)
        kernels.add_up(rows, self.places, sums.reshape(len(self.keys), -1))
        return sums


def chain(keys: Keys) -> Chains:
    """What a kernel needs to add up repeated keys as it goes, with no copy of their gradients."""
    firsts, later = np.empty((2, len(keys)), np.int64)
    return Chains(firsts[: kernels.chain(keys, _hash_table(keys), firsts, later)], later)


def distinct_keys(keys: Keys) -> DistinctKeys:
    distinct, places = np.empty_like(keys), np.empty(len(keys), np.int64)
    return DistinctKeys(distinct[: kernels.number_keys(keys, _hash_table(keys), distinct, places)], places)


def merge(gradients: RowGradients) -> RowGradients:
    """With each key once, in the order of their first coming."""
    distinct = distinct_keys(gradients.keys)
    if len(distinct.keys) == len(gradients.keys):
        return gradients
    return RowGradients(distinct.keys, *map(distinct.add_up, gradients[1:]))


def _hash_table(keys: Keys) -> NDArray[np.int32]:
    return np.zeros(4 << (len(keys) - 1).bit_length(), np.int32)
