"""Lays the documents of one chunk out in rows. It sees only their lengths.

best_fit  splits a document into full rows and a rest, and packs the rests, longest first, each into
          the fullest row that has room. Nothing is dropped.
concat    puts the documents end to end and cuts every `max_length`. The chunk's last row is short.
pad       gives each document a row, and cuts what does not fit.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass

import numpy as np

from paceline.data.order.shuffle import permutation
from paceline.data.rows import NumpyArray, offsets_of, ranges


@dataclass(frozen=True)
class Packing:
    """Pieces of the chunk's tokens, row after row."""

    starts: NumpyArray
    lengths: NumpyArray
    pieces_per_row: NumpyArray


def lay_out(lengths: NumpyArray, packing: str, max_length: int, seed: int | None) -> Packing:
    """With a `seed` the rows are shuffled, so that a long document is spread over many batches."""
    offsets = offsets_of(lengths)
    if packing == "pad":
        return Packing(offsets[:-1], np.minimum(lengths, max_length), np.ones(len(lengths), np.int64))
    if packing == "concat":
        starts = np.arange(0, offsets[-1], max_length)
        sizes, rows = np.minimum(offsets[-1] - starts, max_length), np.arange(len(starts))
    else:
        counts = -(-lengths // max_length)
        starts = np.repeat(offsets[:-1], counts) + ranges(np.zeros_like(counts), counts) * max_length
        sizes = np.minimum(np.repeat(offsets[1:], counts) - starts, max_length)
        rows = _in_order_of_appearance(_best_fit(sizes, max_length))
    if seed is not None and len(rows):
        rows = permutation(seed, int(rows.max()) + 1)[rows]
    order = np.argsort(rows, kind="stable")
    return Packing(starts[order], sizes[order], np.bincount(rows))


def _best_fit(sizes: NumpyArray, capacity: int) -> NumpyArray:
    """A row for each piece."""
    rows = np.empty(len(sizes), np.int64)
    order = np.argsort(-sizes, kind="stable")
    count = full = int(np.count_nonzero(sizes == capacity))
    rows[order[:full]] = np.arange(full)
    # Each open row is one integer, its room in the high bits, so that a sorted list finds the tightest.
    open_rows: list[int] = []
    chosen = []
    for need in (sizes[order[full:]] << 32).tolist():
        index = bisect_left(open_rows, need)
        if index < len(open_rows):
            row = open_rows.pop(index)
        else:
            row, count = capacity << 32 | count, count + 1
        chosen.append(row)
        if row - need >> 32:
            insort(open_rows, row - need)
    rows[order[full:]] = np.array(chosen, np.int64) & 0xFFFFFFFF
    return rows


def _in_order_of_appearance(rows: NumpyArray) -> NumpyArray:
    _, firsts = np.unique(rows, return_index=True)
    return np.argsort(np.argsort(firsts))[rows]
