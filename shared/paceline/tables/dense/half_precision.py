"""A push in 16 bits: its float32 parameters are rounded, and all else is as it was, end to end."""

from collections.abc import Iterator

from paceline.channel.memory import allocate
from paceline.tables.dense.layout import Layout, Piece
from paceline.tables.dense.views import view


def narrowed(part: Layout, dtype: str | None) -> Layout:
    """The layout of a part's push."""
    if dtype is None:
        return part
    pieces: list[Piece] = []
    for piece in part.moving_pieces:
        is_rounded = piece.is_trained and piece.tensor.dtype == "float32"
        tensor = piece.tensor.model_copy(update={"dtype": dtype}) if is_rounded else piece.tensor
        end = pieces[-1].end if pieces else 0
        pieces.append(Piece(tensor, piece.start, piece.stop, end + -end % tensor.item_size))
    return Layout(0, tuple(pieces))


def narrow(part: Layout, pushed: memoryview, dtype: str) -> memoryview:
    payload = allocate(narrowed(part, dtype).moving_size)
    for wide, half in _pairs(part, dtype):
        view(payload, half).copy_(view(pushed, wide))
    return payload


def widen(part: Layout, payload: memoryview, dtype: str) -> memoryview:
    pushed = allocate(part.moving_size)
    for wide, half in _pairs(part, dtype):
        view(pushed, wide).copy_(view(payload, half))
    return pushed


def _pairs(part: Layout, dtype: str) -> Iterator[tuple[Piece, Piece]]:
    return zip(part.moving_pieces, narrowed(part, dtype).pieces, strict=True)
