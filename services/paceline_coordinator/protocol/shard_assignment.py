"""Which processes hold which shard. No I/O.

Its rules:
- A copy counts only if it stands where the furthest does, or holds the gradient that takes it there.
- The copies of one shard lie on different hosts, as far as the spares allow.
- A survivor that is leaving stays only if its shard has no other.
"""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence

from paceline.bus.membership import Membership
from paceline.wire.messages.shards import ShardState
from paceline.wire.messages.training import ShardCopy

Holders = list[list[ShardState]]
"""For each shard, its processes. The first is the one that is read from."""


class ShardAssignment:
    def __init__(self, membership: Membership, copies: int) -> None:
        self.holders: Holders = []
        self._new: set[str] = set()
        """The copies that have joined survivors, and lack their state."""
        self._membership, self._copies = membership, copies

    def choose(self, shards: int, states: Iterable[ShardState]) -> None:
        """Holders that are all to be loaded."""
        self.holders, self._new = self._with_spares([[] for _ in range(shards)], states), set()

    def keep(self, survivors: Holders, states: Iterable[ShardState]) -> None:
        """Spares become the copies that the survivors lack."""
        kept = [(self.staying(each) or each)[: self._copies] for each in survivors]
        members = {each.shard for own in kept for each in own}
        self.holders = self._with_spares(kept, (each for each in states if each.shard not in members))
        self._new = set(self.members) - members

    @property
    def members(self) -> list[str]:
        """Every copy of each shard."""
        return [each.shard for own in self.holders for each in own]

    @property
    def survivors(self) -> list[ShardState]:
        return [each for own in self.holders for each in own if each.shard not in self._new]

    @property
    def further_copies(self) -> tuple[ShardCopy, ...]:
        return tuple(
            ShardCopy(index=index, endpoint=each.endpoint, is_new=each.shard in self._new)
            for index, own in enumerate(self.holders)
            for each in own[1:]
        )

    @property
    def lacks_copy(self) -> bool:
        return any(len(each) < self._copies for each in self.holders)

    @property
    def has_spare(self) -> bool:
        return not set(self._membership.working("params")).issubset(self.members)

    def staying(self, states: Iterable[ShardState]) -> list[ShardState]:
        return [state for state in states if state.shard in self._membership.working("params")]

    def would_lose_a_shard(self, without: Container[str]) -> bool:
        return any(all(each.shard in without for each in own) for own in self.holders)

    def _with_spares(self, holders: Holders, states: Iterable[ShardState]) -> Holders:
        hosts = {beat.member: beat.host for beat in self._membership.known()}
        return with_spares(holders, self.staying(states), self._copies, hosts)


def whole_set(states: Sequence[ShardState], least_step: int) -> Holders:
    """Of processes that were loaded together, the furthest that have every shard between them, if any do."""
    for ahead in sorted(states, key=_progress, reverse=True):
        holders: Holders = [[] for _ in range(ahead.seat.count if ahead.seat else 0)]
        for each in (each for each in states if _can_reach(each, ahead)):
            assert each.seat
            holders[each.seat.index].append(each)
        if ahead.position.step >= least_step and all(holders):
            return holders
    return []


def furthest(states: Iterable[ShardState]) -> ShardState:
    return max(states, key=_progress)


def with_spares(
    holders: Holders, spares: Sequence[ShardState], copies: int, hosts: Mapping[str, str]
) -> Holders:
    """Every shard gets a first process before any gets a second."""
    holders, left = [list(each) for each in holders], list(spares)
    for count in range(copies):
        for own in (each for each in holders if len(each) == count and left):
            taken, free = {hosts[each.shard] for each in own}, Counter(hosts[each.shard] for each in left)
            best = min(
                left, key=lambda each: (hosts[each.shard] in taken, -free[hosts[each.shard]] * (copies > 1))
            )
            left.remove(best)
            own.append(best)
    return holders


def _progress(state: ShardState) -> tuple[tuple[int, int], int]:
    return state.position.progress, state.applied_from


def _can_reach(state: ShardState, ahead: ShardState) -> bool:
    """An `Apply` is sent only once all holders of its generation have its gradient."""
    if state.position.progress < ahead.position.progress:
        return 0 < ahead.applied_from == state.pushed_in
    return (state.position.progress, state.position.cursor) == (
        ahead.position.progress,
        ahead.position.cursor,
    )
