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
from paceline.storage.folder import Folder, open_folder
from paceline.wire.messages.model import Extent, ShardFile, Stored

EXTENT_BYTES = 16 << 20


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

    def extent_at(self, offset: int) -> Extent:
        return Extent(
            tensor=self.tensor,
            slot=self.slot,
            dtype=self.dtype,
            start=self.start,
            stop=self.start + len(self.data) // ITEM_SIZES[self.dtype],
            scalar=self.scalar,
            offset=offset,
            sha256=hashlib.sha256(self.data).hexdigest(),
        )


def write_shard_file(folder: str, name: str, state: Iterable[Values]) -> ShardFile:
    extents: list[Extent] = []
    offset = 0
    with open_folder(folder).writer(name) as file:
        for values in state:
            size = ITEM_SIZES[values.dtype]
            for at in range(0, len(values.data), EXTENT_BYTES):
                data = values.data[at : at + EXTENT_BYTES]
                file.write(data)
                extents.append(values._replace(start=values.start + at // size, data=data).extent_at(offset))
                offset += len(data)
    return ShardFile(name=name, extents=tuple(extents))


class CheckpointReader:
    def __init__(self, stored: Stored) -> None:
        self._folders: dict[str, Folder] = {}
        self._extents: dict[str, list[tuple[str, Extent]]] = defaultdict(list)
        for file in stored.files:
            self._folders[file.name] = open_folder(stored.frozen_folder if file.is_frozen else stored.folder)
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
        data = self._folders[name].read(name, extent.offset, extent.offset + size)
        if data is None:
            raise DamagedCheckpoint(f"{self._folders[name].url(name)} is missing")
        if hashlib.sha256(data).hexdigest() != extent.sha256:
            raise DamagedCheckpoint(
                f"{self._folders[name].url(name)} does not match its checksum at {extent.tensor}"
            )
        return memoryview(data)
