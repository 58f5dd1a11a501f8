"""Seeded randomness from fixed hash functions, so that no library's version can alter the order."""

import hashlib

import numpy as np
from numpy.typing import NDArray


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def scramble(seed: int, numbers: NDArray[np.integer]) -> NDArray[np.uint64]:
    """For each number n, the nth output of SplitMix64."""
    bits = (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def uniform(seed: int, numbers: NDArray[np.integer]) -> NDArray[np.float64]:
    """A value in [0, 1) for each number."""
    return (scramble(seed, numbers) >> np.uint64(11)).astype(np.float64) * 2.0**-53


def permutation(seed: int, count: int) -> NDArray[np.intp]:
    # `scramble` is one to one, so there are no ties for a sorting method to break in its own way.
    return np.argsort(scramble(seed, np.arange(count)))
