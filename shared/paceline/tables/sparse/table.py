"""One shard's part of a sparse table. It has no I/O, and belongs to one thread.

Its rules:
- What happens to a key depends only on the calls that named keys of its partition. So the number of shards
  changes nothing, except under `max_bytes`, and for random admission and rounding with no `draw`.
- A key is counted by the shows that are pushed for it. Until its admission it reads as zeros, and its
  gradients are dropped.
- A call that is refused has changed nothing.

Callers pass contiguous arrays, of which only gradients may be read-only, and only keys of this shard's
partitions.
"""

import math
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh64_intdigest

from paceline.base.errors import InputError
from paceline.config.table import PARTITIONS, RULE_SETTINGS, TableConfig
from paceline.tables.sparse import kernels
from paceline.tables.sparse.delta_tracking import DeltaTracker
from paceline.tables.sparse.gradients import RowGradients, is_moderate
from paceline.tables.sparse.keys import Floats, Indices, Keys, partitions_held, scramble
from paceline.tables.sparse.merging import Chains, chain, merge
from paceline.tables.sparse.store import INDEX_BYTES, RowStore, TableFull
from paceline.tables.sparse.thread_pool import parallel_for
from paceline.tables.sparse.update_rule import Rules, accessor_for
from paceline.wire.row_layout import CANDIDATE, SHOW_SCORE, TableRows, scores

Absent = Literal["create", "initial", "zeros"]
"""What a pull does for a key with no row: make one, give the values that it would get, or give zeros."""

_LARGEST_HALF = 65504.0
_SHRINK_ROWS = 1 << 20
_SET_ROW_SCORE = 10
"""In thresholds. At the default decay it lasts for more than a hundred shrinks with no push."""


class _Settings(NamedTuple):  # numba's cache on disk holds this name, and fails to load without it.
    lr: float
    weight_decay: float
    eps: float
    beta1: float
    beta2: float
    low: float
    high: float


class SparseTable:
    def __init__(
        self, name: str, config: TableConfig, shard: int = 0, shards: int = 1, rules: Rules | None = None
    ) -> None:
        self.name, self.config = name, config
        self.partitions = partitions_held(shard, shards)
        self._own_rule = (rules or Rules()).own_rule(config)
        self.accessor = accessor_for(config, self._own_rule)
        self.store = RowStore(self.accessor, self._share_of(config.memory_bytes))
        self.candidates = RowStore(CANDIDATE) if config.admission > 1 else None
        self.deltas = DeltaTracker(self.store)
        self.evicted = 0
        self.pushes = 0
        self._salt = np.uint64(xxh64_intdigest(name.encode(), config.seed))
        low, high = config.bounds or (-math.inf, math.inf)
        largest = _LARGEST_HALF if self.accessor.is_half else math.inf
        self._bounds = max(low, -largest), min(high, largest)

    @property
    def bytes(self) -> int:
        return self.store.bytes + (self.candidates.bytes if self.candidates else 0)

    def pull(self, keys: Keys, absent: Absent, out: Floats | None = None) -> Floats:
        out = np.empty((len(keys), self.config.dim), np.float32) if out is None else out
        numbers = self.store.read(keys, out)
        if absent != "zeros" and self.config.admission == 1 and len(missing := np.flatnonzero(numbers < 0)):
            out[missing] = values = self._first_values(keys[missing])
            if absent == "create":
                firsts = chain(keys[missing]).firsts
                self._check_capacity(len(firsts))
                created = self._create(keys[missing[firsts]])
                self.store.rows["weights"][created] = values[firsts]
                self.deltas.note_change(keys[missing])
                self.evict()
        return out

    def push(
        self,
        gradients: RowGradients,
        lr_factor: float = 1.0,
        draw: int | None = None,
        *,
        deltas: bool = False,
    ) -> None:
        """Step each key once, with the sum of its gradients. `draw` seeds admission and rounding.

        `deltas` are added to the weights as they are, whatever the rule.
        """
        if not (is_moderate(gradients.values) or np.isfinite(merge(gradients).values).all()):
            raise InputError(f"a gradient for table {self.name!r} is not finite")
        self.pushes += 1
        self.deltas.note_change(gradients.keys)
        draw = self.pushes if draw is None else draw
        found, chains = self.store.find(gradients.keys), chain(gradients.keys)
        numbers = found[chains.firsts]
        if len(missing := np.flatnonzero(found < 0)):
            unknown = merge(gradients.at(missing))
            numbers[numbers < 0] = self._admit(unknown, draw)
        self._update(numbers, gradients, chains, self.config.lr * lr_factor, draw, deltas)
        self.store.promote(numbers)
        self.evict()

    def assign(self, keys: Keys, values: Floats) -> None:
        """Set rows' weights, with no regard to admission. Of a repeated key, the last values count."""
        last = np.flatnonzero(chain(keys).later < 0)
        numbers = self.store.find(unique := keys[last])
        new = unique[numbers < 0]
        self._check_capacity(len(new))
        numbers[numbers < 0] = self._create(new)
        if self.candidates:
            self.candidates.remove(new[self.candidates.find(new) >= 0])
        self.store.rows["weights"][numbers] = values[last].clip(*self._bounds)
        self.store.rows["marks"][numbers] |= kernels.CHANGED
        self.deltas.note_change(unique)
        for slot in self.accessor.slots if self.config.optimizer == "ftrl" else ():
            self.store.rows[slot][numbers] = 0  # Its weights follow from its state.
        self._raise_scores(numbers)
        self.evict()

    def remove(self, keys: Keys) -> None:
        """Remove those of these distinct keys that have a row."""
        numbers = self.store.find(keys)
        self.deltas.note_removal(numbers[numbers >= 0])
        self.store.remove(keys[numbers >= 0])

    def shrink(self, threshold: float | None = None) -> int:
        """Decay the counts, and remove the rows that score too low or are unseen for too long."""
        threshold = self.config.shrink_threshold if threshold is None else threshold
        cold = self._age(self.store, threshold)
        self.deltas.note_decay()
        self.remove(cold)
        if self.candidates:
            self.candidates.remove(self._age(self.candidates, threshold))
        return len(cold)

    def evict(self) -> None:
        """A partition over its share of `max_rows` goes a sixteenth below it, so that scans are rare."""
        if not (most := self.config.max_rows):
            return
        shares = most // PARTITIONS + (np.arange(PARTITIONS) < most % PARTITIONS)
        for store in filter(None, (self.store, self.candidates)):
            for partition in np.flatnonzero(store.counts > shares).tolist():
                cold = store.coldest(partition, keep=shares[partition] - shares[partition] // 16)
                if store is self.store:
                    self.evicted += len(cold)
                    self.remove(cold)
                else:
                    store.remove(cold)

    def add_rows(self, rows: TableRows, candidates: TableRows) -> None:
        """Take stored rows of absent keys. Call `evict` after the last."""
        self._check_capacity(len(rows), len(candidates) if self.candidates else 0)
        numbers = self.store.add(rows["key"].copy(), rows)
        added = self.store.rows[self.store.count - len(numbers) :]
        added["marks"] = 0
        if self.config.bounds:
            added["weights"].clip(*self._bounds, out=added["weights"])
        if self.candidates:
            self.candidates.add(candidates["key"].copy(), candidates)

    def _raise_scores(self, numbers: Indices) -> None:
        """Rows that are set come with no counts, and so get the shows to outlast some shrinks."""
        rows, config = self.store.rows, self.config
        wanted = _SET_ROW_SCORE * config.shrink_threshold / max(config.shrink_decay, 0.01)
        lacking = (wanted - scores(self.store.copy(numbers))).clip(0)
        rows["shows"][numbers] += lacking / SHOW_SCORE
        rows["unseen"][numbers] = 0

    def _admit(self, unknown: RowGradients, draw: int) -> Indices:
        """Create rows for those of these keys that are admitted now. Returns their numbers, or -1."""
        numbers = np.full(len(unknown.keys), -1)
        if self.candidates:
            admitted, before = self._count(self.candidates, unknown)
        else:
            admitted = self._chance(unknown, draw)
            self._check_capacity(int(admitted.sum()))
        numbers[admitted] = created = self._create(unknown.keys[admitted])
        self.store.rows["weights"][created] = self._first_values(unknown.keys[admitted])
        for field in ("shows", "clicks") if self.candidates else ():
            self.store.rows[field][created] = before[field]
        return numbers

    def _chance(self, unknown: RowGradients, draw: int) -> NDArray[np.bool]:
        if self.config.admission == 1:
            return np.ones(len(unknown.keys), bool)
        uniform = scramble(scramble(unknown.keys ^ ~self._salt) + np.uint64(draw)) / 2.0**64
        is_admitted: NDArray[np.bool] = uniform >= (1 - self.config.admission) ** unknown.shows.astype(float)
        return is_admitted

    def _count(self, candidates: RowStore, unknown: RowGradients) -> tuple[NDArray[np.bool], TableRows]:
        """Which keys reach the count, and what they had before. The others are counted as candidates."""
        numbers = candidates.find(unknown.keys)
        before = candidates.copy(numbers)
        admitted = before["shows"] + unknown.shows >= self.config.admission
        new, promoted = ~admitted & (numbers < 0), admitted & (numbers >= 0)
        self._check_capacity(int(admitted.sum()), int(new.sum() - promoted.sum()))
        numbers[new] = candidates.add(unknown.keys[new])
        waiting = numbers[~admitted]
        candidates.rows["shows"][waiting] += unknown.shows[~admitted]
        candidates.rows["clicks"][waiting] += unknown.clicks[~admitted]
        candidates.rows["unseen"][waiting] = 0
        candidates.remove(unknown.keys[promoted])
        return admitted, before[admitted]

    def _create(self, keys: Keys) -> Indices:
        numbers = self.store.add(keys)
        if first := self.config.initial_accumulator_value:
            self.store.rows["sum"][numbers] = first
        return numbers

    def _first_values(self, keys: Keys) -> Floats:
        values = np.zeros((len(keys), self.config.dim), np.float32)
        if self.config.init != "zeros":
            kernels.draw(
                keys, self._salt, self.config.init == "normal", float(self.config.init_scale), values
            )
        values.clip(*self._bounds, out=values)
        return values.astype(np.float16).astype(np.float32) if self.accessor.is_half else values

    def _update(
        self, numbers: Indices, gradients: RowGradients, chains: Chains, lr: float, draw: int, deltas: bool
    ) -> None:
        """In place, or on a float32 copy of the rows where the kernel cannot do all of it."""
        if not (self.accessor.is_half or self._own_rule):
            return self._run_kernel(self.store.floats, numbers, gradients, chains, lr, deltas)
        present = numbers >= 0
        rows = self.accessor.wide.converted(self.store.copy(numbers[present]))
        if self._own_rule and not deltas:
            state = {slot: rows[slot] for slot in self.accessor.slots}
            self._own_rule.update(rows["weights"], state, merge(gradients).values[present], lr)
            rows["weights"].clip(*self._bounds, out=rows["weights"])
        floats = rows.view(np.float32).reshape(len(rows), rows.itemsize // 4)
        self._run_kernel(floats, np.where(present, present.cumsum() - 1, -1), gradients, chains, lr, deltas)
        if self.accessor.is_half:
            kernels.round_randomly(
                floats, self.config.dim, scramble(np.array([draw], np.uint64) ^ self._salt)[0]
            )
        return self.store.write(numbers[present], self.accessor.converted(rows))

    def _run_kernel(
        self, rows: Floats, numbers: Indices, gradients: RowGradients, chains: Chains, lr: float, deltas: bool
    ) -> None:
        config = self.config
        name = "sum" if deltas else config.optimizer
        rule = list(RULE_SETTINGS).index(name) if name in RULE_SETTINGS else -1
        eps = config.eps or (1e-8 if rule == kernels.ADAM else 1e-10)
        decay = 0 if deltas else config.weight_decay or 0
        given = (lr, decay, eps, *(config.betas or (0.9, 0.999)), *self._bounds)
        settings, floats = _Settings(*map(float, given)), tuple(map(kernels.read_only, gradients[1:]))

        def step(part: slice) -> None:
            entries = (chains.firsts[part], chains.later, *floats)
            scratch = np.empty(config.dim + 32, np.float32)[16:-16]  # It shares no cache line with others.
            kernels.update(rows, numbers[part], entries, rule, settings, scratch)

        parallel_for(step, len(numbers))

    def _age(self, store: RowStore, threshold: float) -> Keys:
        """Decay the counts, and return the keys to remove."""
        cold, longest = [np.empty(0, np.uint64)], self.config.max_unseen or math.inf
        for start in range(0, store.count, _SHRINK_ROWS):
            rows = store.rows[start : start + _SHRINK_ROWS]
            rows["shows"] *= np.float32(self.config.shrink_decay)
            rows["clicks"] *= np.float32(self.config.shrink_decay)
            cold.append(rows["key"][(scores(rows) < threshold) | (rows["unseen"] >= longest)])
            rows["unseen"] += rows["unseen"] < 65535
        return np.concatenate(cold)

    def _share_of(self, limit: int | None) -> int | None:
        return limit and limit * len(self.partitions) // PARTITIONS

    def _check_capacity(self, rows: int, candidates: int = 0) -> None:
        if (share := self._share_of(self.config.max_bytes)) is None:
            return
        needed = (self.store.count + rows) * (self.store.row_bytes + INDEX_BYTES)
        if self.candidates:
            needed += (self.candidates.count + candidates) * (self.candidates.row_bytes + INDEX_BYTES)
        if needed > share:
            raise TableFull(
                f"table {self.name!r} would take {needed:,} bytes on a shard, whose share of max_bytes is "
                f"{share:,}. Raise max_bytes, shrink the table, or set max_rows or admission."
            )
