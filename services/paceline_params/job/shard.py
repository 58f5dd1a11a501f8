"""A shard's decisions, with no I/O. It takes orders and pushes in any order, any number of times.

Its rules:
- Nothing of an older generation than its own is accepted.
- Only `Apply` changes the weights, and only the one for the step that is fully folded.
- A push counts only towards the open step. So whatever was computed from a torn read is dropped, since the
  step that it was read in has closed.
- A fold survives a new generation until that generation's first push, so that a new coordinator can send
  the last `Apply` to a shard that missed it.
- A new copy steps like any other, from zeros, and keeps a backlog of what has changed it. It claims its
  slot only once it has loaded a checkpoint and repeated the backlog on that.
- In `async` mode no step is open. Requests are for the weights as they are, a push is staged, and each
  `Apply` names the one that it applies. In `geo` mode a push is minus a delta, and is folded as any other.
"""

import traceback

import numpy as np

from paceline.base.errors import JobError, MessageError, PacelineError
from paceline.channel.memory import BufferPool
from paceline.tables.dense.half_precision import narrowed, widen
from paceline.tables.dense.table import DenseTable
from paceline.wire.array import Array
from paceline.wire.message import Message
from paceline.wire.messages.errors import Failed
from paceline.wire.messages.parameters import Accepted, Declined, PullChanges, PullRows, Push, Request, Write
from paceline.wire.messages.shards import (
    Applied,
    Apply,
    Broken,
    Endpoint,
    Folded,
    Load,
    Position,
    ShardSlot,
    ShardState,
)
from paceline_params.job.gradient_fold import Fold
from paceline_params.job.mode import SHARD_MODES, ShardMode
from paceline_params.job.sparse import SparseStep, SparseTables
from paceline_params.job.staged_gradients import StagedGradients


class Shard:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.generation = 0
        self.unload()

    def admit(self, generation: int) -> bool:
        """Whether an order of this generation is to be accepted."""
        self.generation = max(self.generation, generation)
        return generation == self.generation

    def unload(self) -> None:
        self.slot: ShardSlot | None = None
        self.table: DenseTable | None = None
        self.sparse = SparseTables()
        self.position = Position()
        self.pool = BufferPool(0)
        self._mode = ShardMode()
        self._staged = StagedGradients(self.pool)
        self._last_apply: Apply | None = None
        self._fold: Fold | None = None
        self._sparse_step: SparseStep | None = None
        self._folded: Folded | None = None
        self._broken: Failed | None = None
        self._pushed_in = self._applied_from = 0
        self.backlog: list[tuple[Push, memoryview] | Apply] | None = None

    def load(self, load: Load, table: DenseTable, sparse: SparseTables | None = None) -> None:
        self.unload()
        self.slot, self.position, self.pool = load.seat, load.position, BufferPool(table.part.moving_size)
        self.table, self.sparse = table, sparse or SparseTables()
        self._mode, self._staged = SHARD_MODES[load.mode], StagedGradients(self.pool)
        self.backlog = [] if load.awaits_fill else None

    def fill(self, load: Load, table: DenseTable, sparse: SparseTables) -> None:
        """`load` is for a checkpoint from since the backlog began. What that holds already is passed over."""
        backlog = self.backlog or []
        self.load(load, table, sparse)
        for each in backlog:
            if isinstance(each, Apply):
                self.apply(each)
            elif self._mode.serves(each[0].step, self.position.step):
                self._take(table, *each)

    @property
    def held_slot(self) -> ShardSlot | None:
        return self.slot if self.backlog is None else None

    def state(self) -> ShardState:
        return ShardState(
            shard=self.endpoint.member,
            generation=self.generation,
            endpoint=self.endpoint,
            seat=self.held_slot,
            position=self.position,
            last_apply=self._last_apply,
            pushed_in=self._pushed_in,
            applied_from=self._applied_from,
            has_gradient=bool(self._fold and self._fold.is_complete),
        )

    def open_table(self, request: Request) -> DenseTable | Declined:
        """The table, if the request is about the weights as they are now."""
        table, generation, step = self.table, self.generation, self.position.step
        if table and request.generation == generation and self._mode.serves(request.step, step):
            return table
        where = f"at step {step} of generation {generation}" if table else "empty"
        return Declined(reason=f"{self.endpoint.member} is {where}")

    def write(self, write: Write) -> Accepted | Declined:
        table = self.open_table(write)
        if isinstance(table, Declined):
            return table
        if self.position.batches or write.step or write.offset + len(write.data) > table.part.size:
            raise MessageError("first values must lie within the shard, and come before the first step")
        table.memory[write.offset : write.offset + len(write.data)] = write.data
        return Accepted()

    def pull_rows(self, pull: PullRows | PullChanges) -> Message:
        if isinstance(table := self.open_table(pull), Declined):
            return table
        return self.sparse.pull(pull) if isinstance(pull, PullRows) else self.sparse.pull_changes(pull)

    def push(self, push: Push, pushed: memoryview) -> Accepted | Declined:
        table = self.open_table(push)
        if isinstance(table, Declined):
            return table
        if len(pushed) != (size := narrowed(table.part, push.narrow).moving_size):
            raise MessageError(f"a push has {size:,} bytes here, not {len(pushed):,}")
        self._mode.check(push)
        for name in push.rows:
            self.sparse.gradients_in(push, name)
        if push.narrow:
            pushed = widen(table.part, pushed, push.narrow)
        if self.backlog is not None:
            self.backlog.append((push, memoryview(bytearray(pushed))))
        self._take(table, push, pushed)
        return Accepted()

    def folded(self) -> Folded | None:
        """The report on the open step, once this generation has pushed all of it."""
        fold = self._fold
        if not (self.table and fold and fold.is_complete and fold.generation == self.generation):
            return None
        if self._folded is None:
            dense = np.empty(0) if fold.is_empty else self.table.squares()
            self._folded = Folded(
                shard=self.endpoint.member,
                generation=self.generation,
                step=self.position.step + 1,
                squares=Array.from_numpy(np.concatenate([dense, *self._sparse_of(fold).squares()])),
            )
        return self._folded

    def apply(self, order: Apply) -> Applied | Broken | None:
        if self.table and order.position.progress > self.position.progress:
            if order.staged and (staged := self._staged.get(order.staged)):
                self._add_to_fold(self.table, *staged)
                self._staged.forget(order.staged, order.oldest)
            if self._fold and self._fold.is_complete:
                self._step(self.table, self._fold, order)
        member, position = self.endpoint.member, self.position
        if self._broken:
            return Broken(shard=member, generation=self.generation, error=self._broken)
        if order.position.progress != position.progress:
            return None
        return Applied(shard=member, generation=self.generation, step=position.step, batches=position.batches)

    def _take(self, table: DenseTable, push: Push, pushed: memoryview) -> None:
        self._pushed_in = push.generation
        if self._mode.stages_pushes:
            self._staged.add(push, pushed)
        else:
            self._add_to_fold(table, push, pushed)

    def _add_to_fold(self, table: DenseTable, push: Push, pushed: memoryview) -> None:
        if self._fold is None or self._fold.generation != push.generation:
            trained = table.part.names
            self._fold, self._sparse_step, self._folded = Fold(push, table, self.pool, trained), None, None
        self._fold.add(push, pushed)

    def _step(self, table: DenseTable, fold: Fold, order: Apply) -> None:
        try:
            if not order.skip:
                self._sparse_of(fold).apply(order, self.position.step, deltas=self._mode.takes_deltas)
        except Exception as error:  # A table is full, or a user's rule has raised.
            self.unload()
            known = error if isinstance(error, PacelineError) else JobError(traceback.format_exc().rstrip())
            self._broken = Failed.of(known)
        else:
            table.step(
                table.part.names if order.skip else fold.unused,
                order.clip_scale,
                order.lr_factor,
                order.average_share,
            )
            self.position, self._last_apply, self._applied_from = order.position, order, fold.generation
            if self.backlog is not None:
                self.backlog.append(order)
            self._fold = self._sparse_step = self._folded = None

    def _sparse_of(self, fold: Fold) -> SparseStep:
        self._sparse_step = self._sparse_step or SparseStep(self.sparse, fold.batches)
        return self._sparse_step
