"""The mean of a step's gradients over any number of ranks, with the bits that one process would get.

`all_reduce` adds in an order that depends on the number of ranks. Here the batches come in waves, one for
each rank. After a wave each rank takes its slice of every batch's gradient, and folds those in batch order,
with the shards' arithmetic. After the last wave the slices are gathered. Moving bytes changes no bit, and
neither does cutting an elementwise operation between blocks.

Ranks on one host's CPU read each other's slices in place, through shared memory.
"""

import struct
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.channel.memory import Segment, attach
from paceline.collective.deterministic_pool import DeterministicPool
from paceline.collective.group import Group
from paceline.tables.dense.arithmetic import block_squares, fold_into
from paceline.tables.dense.layout import ALIGNMENT, Layout, cut
from paceline.tables.dense.views import part_of, typed, view_of
from paceline.wire.messages.parameters import SegmentRef

_REF_BYTES = 256


class _PieceViews(NamedTuple):
    is_trained: bool
    mean: torch.Tensor
    by_rank: dict[int, torch.Tensor]


class OrderedFold:
    def __init__(
        self,
        layout: Layout,
        group: Group,
        device: torch.device,
        threads: DeterministicPool,
        *,
        may_share: bool,
    ) -> None:
        """Every rank makes one at the same time. A batch's buffers travel behind its gradient."""
        self._group, self._device, self._threads = group, device, threads
        self._slices = cut(Layout(0, layout.moving_pieces), group.size)
        self._own = self._slices[group.rank]
        self._trained = [piece.tensor.name for piece in layout.pieces if piece.is_trained]
        size = layout.moving_size + ALIGNMENT - layout.moving_size % ALIGNMENT
        self._segment = Segment(2 * size) if device.type == "cpu" else None
        if self._segment:
            gradient, self._mean = typed(self._segment.memory, "uint8").split(size)
        else:
            gradient, self._mean = torch.zeros(2, size, dtype=torch.uint8, device=device)
        self._gradient = gradient
        self.gradient, self.mean = (
            {
                piece.tensor.name: view_of(memory, piece).view(piece.tensor.shape)
                for piece in layout.moving_pieces
            }
            for memory in (gradient, self._mean)
        )
        """By name: where this rank writes its batch's results, and where the step's arrive."""
        shared = {peer: each.split(size) for peer, each in self._attach_peers(may_share).items()}
        self._shared_means = {peer: memory[1] for peer, memory in shared.items()}
        self._sources = {group.rank: part_of(gradient, self._own)} | {
            peer: part_of(shared[peer][0], self._own) if shared else gradient.new_empty(self._own.size)
            for peer in group.peers
        }
        """This rank's slice of each rank's gradient."""
        self._stripes = [self._views_of(stripe) for stripe in cut(self._own, threads.count)]
        self.begin()

    @property
    def is_shared(self) -> bool:
        return bool(self._shared_means)

    def begin(self) -> None:
        self.unused = set(self._trained)
        """The parameters that no batch has used so far."""
        self._weight, self._is_first_wave = 0.0, True

    def add_wave(self, weight: float, unused: Collection[str]) -> None:
        """Once this rank has written `gradient`. One that has no batch in this wave gives a weight of 0."""
        self.fold_wave(self._group.all_gather(self.note(weight, unused)))

    def note(self, weight: float, unused: Collection[str]) -> bytes:
        return struct.pack("d", weight) + bytes(name in unused for name in self._trained)

    def fold_wave(self, notes: Sequence[bytes]) -> None:
        """The second half of `add_wave`, for a caller that has gathered every rank's `note` itself."""
        group, shares = self._group, []
        for rank, note in enumerate(notes):
            if theirs := struct.unpack_from("d", note)[0]:
                self._weight += theirs
                shares.append((rank, theirs / self._weight))
                self.unused &= {name for name, flag in zip(self._trained, note[8:], strict=True) if flag}
        if group.peers and not self.is_shared:
            senders = {rank for rank, _ in shares} | ({0} if self._is_first_wave else set())
            takers = group.peers if group.rank in senders else []
            outgoing = {peer: part_of(self._gradient, self._slices[peer]) for peer in takers}
            group.all_to_all(
                outgoing, {peer: self._sources[peer] for peer in senders - {group.rank}}, self._device
            )
        self._threads.map(lambda stripe: self._fold(stripe, shares), self._stripes)
        self._is_first_wave = False
        if self.is_shared:
            group.all_gather(b"\0")  # From now on a gradient may be overwritten, and a mean be read.

    def finish(self) -> None:
        """Complete `mean`."""
        group = self._group
        incoming = {peer: part_of(self._mean, self._slices[peer]) for peer in group.peers}
        for peer, mean in self._shared_means.items():
            incoming[peer].copy_(part_of(mean, self._slices[peer]))
        if group.peers and not self.is_shared:
            group.all_to_all(
                dict.fromkeys(group.peers, part_of(self._mean, self._own)), incoming, self._device
            )

    def squares(self) -> NDArray[np.float64]:
        """The sums of squares of this rank's blocks of `mean`."""
        means = ([each.mean for each in stripe if each.is_trained] for stripe in self._stripes)
        return np.concatenate(self._threads.map(block_squares, means)) if self._weight else np.empty(0)

    def _views_of(self, stripe: Layout) -> list[_PieceViews]:
        mean = self._mean[self._own.offset + stripe.offset :]
        sources = {rank: source[stripe.offset :] for rank, source in self._sources.items()}
        return [
            _PieceViews(
                each.is_trained, view_of(mean, each), {rank: view_of(sources[rank], each) for rank in sources}
            )
            for each in stripe.pieces
        ]

    def _fold(self, stripe: list[_PieceViews], shares: list[tuple[int, float]]) -> None:
        for is_trained, mean, by_rank in stripe:
            if is_trained:
                fold_into(mean, ((by_rank[rank], share) for rank, share in shares))
            elif self._is_first_wave:  # The first batch's buffers are the step's.
                mean.copy_(by_rank[0])

    def _attach_peers(self, may_share: bool) -> dict[int, torch.Tensor]:
        """The memory of every peer, or of none."""
        ref = self._segment.ref if self._segment and may_share else None
        refs = self._group.all_gather((ref.model_dump_json() if ref else "").encode().ljust(_REF_BYTES))
        found = {
            peer: typed(memory, "uint8")
            for peer in self._group.peers
            if refs[peer].strip() and (memory := attach(SegmentRef.model_validate_json(refs[peer])))
        }
        has_all = bytes([len(found) == len(self._group.peers)])
        return found if all(each[0] for each in self._group.all_gather(has_all)) else {}
