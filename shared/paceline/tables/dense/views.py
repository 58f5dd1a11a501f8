"""Tensors over memory that something else owns."""

import warnings

import torch

from paceline.tables.dense.layout import Layout, Piece

# Another process's memory is read-only on purpose.
warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)


def view(memory: memoryview, piece: Piece) -> torch.Tensor:
    """A piece's elements, flat, within its part's memory."""
    return typed(memory[piece.offset : piece.end], piece.tensor.dtype)


def typed(memory: memoryview, dtype: str) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=getattr(torch, dtype))


def view_of(memory: torch.Tensor, piece: Piece) -> torch.Tensor:
    """The same within bytes on any device."""
    return memory[piece.offset : piece.end].view(getattr(torch, piece.tensor.dtype))


def part_of(memory: torch.Tensor, part: Layout) -> torch.Tensor:
    return memory[part.offset : part.offset + part.size]
