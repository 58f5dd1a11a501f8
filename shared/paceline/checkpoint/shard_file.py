"""A shard's file: raw bytes, in extents that the manifest lists with their checksums.

An extent names its tensor and its range of elements, and nothing about shards. So a checkpoint loads into
any number of shards, each reading and checking only the extents that it needs, one at a time.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from paceline.base.errors import JobError
from paceline.config.tensor_spec import ITEM_SIZES
from paceline.storage.folder import open_folder
from paceline.wire.messages.model import Extent, ShardFile, Stored

_EXTENT_BYTES = 16 << 20


class DamagedCheckpoint(JobError):
    pass


class Values(NamedTuple):
    """Consecutive elements of one slot of a tensor."""

    tensor: str
    slot: str
    dtype: str
    start: int
    data: memoryview
    scalar: bool = False


def write_shard_file(folder: str, name: str, state: Iterable[Values]) -> ShardFile:
    extents: list[Extent] = []
    offset = 0
    with open_folder(folder).writer(name) as file:
        for values in state:
            size = ITEM_SIZES[values.dtype]
            for at in range(0, len(values.data), _EXTENT_BYTES):
                data = values.data[at : at + _EXTENT_BYTES]
                file.write(data)
                extent = Extent(
                    tensor=values.tensor,
                    slot=values.slot,
                    dtype=values.dtype,
                    start=values.start + at // size,
                    stop=values.start + (at + len(data)) // size,
                    scalar=values.scalar,
                    offset=offset,
                    sha256=hashlib.sha256(data).hexdigest(),
                )
                extents.append(extent)
                offset += len(data)
    return ShardFile(name=name, extents=tuple(extents))


class CheckpointReader:
    def __init__(self, stored: Stored) -> None:
        self._folder = open_folder(stored.folder)
        self._extents: dict[str, list[tuple[str, Extent]]] = defaultdict(list)
        for file in stored.files:
            for extent in file.extents:
                self._extents[extent.tensor].append((file.name, extent))

    def read(self, tensor: str, start: int, stop: int, slot: str | None = None) -> Iterator[Values]:
        """Elements `start` to `stop` of one slot of a tensor, in order, or of all its slots."""
        for name, extent in self._extents[tensor]:
            first, last = max(start, extent.start), min(stop, extent.stop)
            if slot not in (None, extent.slot):
                continue
            if extent.scalar:
                yield Values(tensor, extent.slot, extent.dtype, 0, self._checked(name, extent), scalar=True)
            elif first < last:
                size = ITEM_SIZES[extent.dtype]
                data = self._checked(name, extent)[
                    (first - extent.start) * size : (last - extent.start) * size
                ]
                yield Values(tensor, extent.slot, extent.dtype, first, data)

    def _checked(self, name: str, extent: Extent) -> memoryview:
        size = (extent.stop - extent.start) * ITEM_SIZES[extent.dtype]
        data = self._folder.read(name, extent.offset, extent.offset + size)
        if data is None:
            raise DamagedCheckpoint(f"{self._folder.url(name)} is missing")
        if hashlib.sha256(data).hexdigest() != extent.sha256:
            raise DamagedCheckpoint(
                f"{self._folder.url(name)} does not match its checksum at {extent.tensor}"
            )
        return memoryview(data)
