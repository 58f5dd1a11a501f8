"""Where each tensor of a model lies in one flat run of bytes, and how that run is cut across shards.

Trained parameters come first, then buffers, then frozen parameters, which no step sends again.
Every tensor starts on a 64-byte boundary, and is cut only between blocks of 4,096 elements counted from its
own start. Vector kernels then treat each element alike wherever the cuts fall, so that the number of
shards changes no bit of the result. A tensor whose optimizer looks at all of it, as Muon does, is never cut.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from paceline.config.tensor_spec import TensorSpec

ALIGNMENT = 64
BLOCK = 4096
_ROLE_ORDER = ("trained", "buffer", "frozen")


@dataclass(frozen=True)
class Piece:
    """Elements `start` to `stop` of a flattened tensor, which lie `offset` bytes into a part."""

    tensor: TensorSpec
    start: int
    stop: int
    offset: int

    @property
    def end(self) -> int:
        return self.offset + (self.stop - self.start) * self.tensor.item_size

    @property
    def is_trained(self) -> bool:
        return self.tensor.role == "trained"

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.tensor.count


@dataclass(frozen=True)
class Layout:
    """Where tensors lie in a flat buffer: a whole model's, or a shard's part, `offset` bytes into that."""

    offset: int
    pieces: tuple[Piece, ...]

    @property
    def size(self) -> int:
        return self.pieces[-1].end if self.pieces else 0

    @cached_property
    def moving_pieces(self) -> tuple[Piece, ...]:
        """Those before the frozen parameters, which are pulled and pushed."""
        return tuple(piece for piece in self.pieces if piece.tensor.role != "frozen")

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(piece.tensor.name for piece in self.pieces)

    @property
    def moving_size(self) -> int:
        return self.moving_pieces[-1].end if self.moving_pieces else 0


def lay_out(tensors: tuple[TensorSpec, ...]) -> Layout:
    """The whole model, as one part. Tensors with no elements take no place in it."""
    pieces: list[Piece] = []
    for tensor in sorted(tensors, key=lambda tensor: _ROLE_ORDER.index(tensor.role)):
        if tensor.count:
            end = pieces[-1].end if pieces else 0
            pieces.append(Piece(tensor, 0, tensor.count, end + -end % ALIGNMENT))
    return Layout(0, tuple(pieces))


def cut(whole: Layout, count: int) -> list[Layout]:
    """Parts with about equal shares of the moving bytes. The last also has the frozen parameters.

    Their offsets count from the start of `whole`, which may itself be a part.
    """
    edges = [whole.moving_size * index // count for index in range(count)] + [whole.size]
    return [_between(whole, edges[index], edges[index + 1]) for index in range(count)]


def share_out(pieces: Sequence[Piece], count: int) -> list[list[Piece]]:
    """Into about equal shares of whole tensors."""
    shares: list[list[Piece]] = [[] for _ in range(count)]
    sizes = [0] * count
    for piece in sorted(pieces, key=lambda each: -each.stop):
        smallest = sizes.index(min(sizes))
        shares[smallest].append(piece)
        sizes[smallest] += piece.stop
    return shares


def _between(whole: Layout, low: int, high: int) -> Layout:
    """The blocks whose first byte lies from `low` up to `high`."""
    found = []
    for piece in whole.pieces:
        start, stop = _first_block_from(piece, low), _first_block_from(piece, high)
        if start < stop:
            found.append(
                (piece.tensor, start, stop, piece.offset + (start - piece.start) * piece.tensor.item_size)
            )
    base = found[0][3] if found else 0
    return Layout(base, tuple(Piece(tensor, start, stop, at - base) for tensor, start, stop, at in found))


def _first_block_from(piece: Piece, offset: int) -> int:
    block = BLOCK if piece.tensor.is_divisible else piece.stop
    blocks = -(-max(offset - piece.offset, 0) // (block * piece.tensor.item_size))
    return min(piece.start + blocks * block, piece.stop)
