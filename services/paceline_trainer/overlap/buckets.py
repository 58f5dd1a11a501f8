"""Divides a shard's part into the runs of bytes that travel one at a time."""

from typing import NamedTuple

from paceline.tables.dense.layout import Layout

LEAST_BYTES = 4 << 20
_MOST_BUCKETS = 8
"""Each costs a round trip."""


class Bucket(NamedTuple):
    """Bytes `start` to `stop` of a shard's part, and the tensors that have a piece in them."""

    shard: int
    start: int
    stop: int
    names: frozenset[str]


def buckets_of(shard: int, part: Layout) -> list[Bucket]:
    """They cover the part, in the order in which a model tends to need them.

    So the buffers and frozen parameters come first, in one bucket, although they lie last.
    """
    trained = [piece for piece in part.pieces if piece.is_trained]
    others = part.pieces[len(trained) :]
    end = others[0].offset if others else part.size
    buckets = []
    if others:
        buckets.append(Bucket(shard, end, part.size, frozenset(each.tensor.name for each in others)))
    size, start, names = max(LEAST_BYTES, end // _MOST_BUCKETS), 0, []
    for piece in trained:
        names.append(piece.tensor.name)
        stop = end if piece is trained[-1] else piece.end
        if stop - start >= size or stop == end:
            buckets.append(Bucket(shard, start, stop, frozenset(names)))
            start, names = stop, []
    return buckets
