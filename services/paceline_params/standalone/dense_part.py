"""A standalone shard's range of a dense table. It has the methods of a `SparsePart`."""

from collections.abc import Iterator

import numpy as np
import torch

from paceline.base.errors import MessageError
from paceline.channel import memory
from paceline.checkpoint.shard_file import CheckpointReader, Values
from paceline.config.standalone import DenseConfig
from paceline.tables.dense.layout import cut, lay_out
from paceline.tables.dense.optimizers import check_optimizer
from paceline.tables.dense.table import DenseTable
from paceline.tables.sparse.gradients import check_finite
from paceline.tables.sparse.keys import Floats
from paceline.transport.payloads import DONE, NO_PAYLOAD, Allocator, Reply
from paceline.wire.messages import table_calls as calls
from paceline.wire.messages.model import VALUE, ShardFile, Stored
from paceline.wire.messages.shards import ShardSlot


class DensePart:
    accessor = None

    def __init__(self, name: str, config: DenseConfig, slot: ShardSlot) -> None:
        torch.set_num_threads(1)  # As in a job, so that the number of shards changes no bit.
        self._tensor = config.tensor(name)
        check_optimizer(config.torch_optimizer, [self._tensor.optimizer])
        part = cut(lay_out((self._tensor,)), slot.count)[slot.index]
        self._table = DenseTable(part, config.torch_optimizer, memory.allocate(part.size))
        self._values = np.frombuffer(self._table.memory, np.float32)
        self._start = part.pieces[0].start if part.pieces else 0

    def serve(self, call: calls.TableCall, payload: memoryview, allocate: Allocator, factor: float) -> Reply:
        match call:
            case calls.PullDense():  # A copy, since the table may be stepped while this is being sent.
                values = self._range(call.start, call.stop)
                np.frombuffer(copy := allocate(values.nbytes), np.float32)[:] = values
                return DONE[0], copy
            case calls.PushDenseParam() if len(payload) % 4 == 0:
                check_finite(values := np.frombuffer(payload, np.float32), "a value")
                self._range(call.start, call.start + len(values))[:] = values
            case calls.PushDenseGradient() if len(payload) == self._values.nbytes:
                check_finite(np.frombuffer(payload, np.float32), "a gradient")
                self._table.fold([(payload, 1)])
                self._table.step((), 1.0, call.lr_factor * factor)
            case calls.MeasureTable():
                size = sum(len(each.data) for each in self._table.state())
                return calls.Measured(rows=len(self._values), memory=size), NO_PAYLOAD
            case _:
                size = len(payload)
                raise MessageError(f"the dense table {call.table!r} cannot take it, with {size:,} bytes")
        return DONE

    def state(self, save: calls.WriteSave | None = None) -> Iterator[Values]:
        is_checkpoint = not save or save.mode == "checkpoint"
        return (each for each in self._table.state() if is_checkpoint or each.slot == VALUE)

    def load(self, saves: list[Stored], base: str | None = None) -> None:
        """Shards that were saved amid pushes differ in their step counts. The one read last counts."""
        files = sorted(saves[-1].files, key=self._holds_our_start)
        self._table.restore(CheckpointReader(saves[-1].model_copy(update={"files": files})))

    def _holds_our_start(self, file: ShardFile) -> bool:
        own = (each for each in file.extents if (each.tensor, each.slot) == (self._tensor.name, VALUE))
        return any(each.start <= self._start < each.stop for each in own)

    def _range(self, start: int, stop: int) -> Floats:
        if not self._start <= start <= stop <= self._start + len(self._values):
            raise MessageError(f"elements {start:,} to {stop:,} are not all this shard's")
        return self._values[start - self._start : stop - self._start]
