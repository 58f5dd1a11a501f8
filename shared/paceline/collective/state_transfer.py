"""A run's state from a rank that has it to those that lack it, in the form that a checkpoint holds."""

from collections.abc import Iterable, Iterator, Sequence

import msgpack
import torch

from paceline.checkpoint.shard_file import Values
from paceline.collective.group import Group
from paceline.tables.dense.views import typed


def send_state(group: Group, receivers: Sequence[int], tensors: Iterable[list[Values]]) -> None:
    """`tensors` has the slots of one tensor at a time, so that a GPU's state is never on the CPU whole."""

    def send(data: memoryview | bytes) -> None:
        group.exchange(dict.fromkeys(receivers, typed(memoryview(data).cast("B"), "uint8")), {})

    for slots in tensors:
        header = msgpack.packb([each._replace(data=each.data.nbytes) for each in slots])  # type: ignore[arg-type]
        send(len(header).to_bytes(8))
        send(header)
        for each in slots:
            send(each.data)


class PeerReader:
    """Stands in for a checkpoint's reader. Tensors are read whole, in the order in which they were sent."""

    def __init__(self, group: Group, source: int) -> None:
        self._group, self._source = group, source

    def read(self, tensor: str, start: int, stop: int, slot: str | None = None) -> Iterator[Values]:
        for fields in msgpack.unpackb(self._receive(int.from_bytes(self._receive(8)))):
            values = Values(*fields)
            assert values.tensor == tensor
            yield values._replace(data=self._receive(fields[Values._fields.index("data")]))

    def _receive(self, size: int) -> memoryview:
        data = torch.empty(size, dtype=torch.uint8)
        self._group.exchange({}, {self._source: data})
        return data.numpy().data
