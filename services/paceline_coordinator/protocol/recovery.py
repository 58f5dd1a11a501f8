"""Whether a new generation can go on from what the shards hold. No I/O."""

from collections.abc import Iterable

from paceline.config.train import TrainConfig
from paceline.data.order.cursor import ends_epoch
from paceline.wire.message import Outgoing
from paceline.wire.messages.shards import Position, ShardState


def survivors(states: Iterable[ShardState], run: str, bus: str, committed: int) -> list[ShardState] | None:
    """The shards that were last loaded together, in order, if none is missing and they are worth having.

    They are not if they stand before the `committed` checkpoint, as replaced shards do that have woken up.
    Nor before the first step, when their first values may be half written.
    """
    seated = [(state.seat, state) for state in states if state.seat and state.seat.run == run]
    newest = max((seat.loaded_in for seat, _ in seated), default=0)
    together = {
        seat.index: (seat, state) for seat, state in seated if (seat.loaded_in, seat.bus) == (newest, bus)
    }
    if not any(
        seat.count == len(together) and state.position.step >= max(committed, 1)
        for seat, state in together.values()
    ):
        return None
    return [together[index][1] for index in sorted(together)]


def furthest(shards: list[ShardState]) -> ShardState:
    return max(shards, key=lambda state: state.position.progress)


def missed_applies(shards: list[ShardState], generation: int) -> list[Outgoing]:
    """The last `Apply`, for those that did not get it. They still hold the fold that it applies."""
    ahead = furthest(shards)
    if ahead.last_apply is None:
        return []
    order = ahead.last_apply.model_copy(update={"generation": generation})
    return [
        Outgoing(state.shard, order) for state in shards if state.position.progress < ahead.position.progress
    ]


def is_short(position: Position, train: TrainConfig) -> bool:
    """Whether its step had fewer batches because the data ended. Only some modes promise that it matters."""
    is_partial = train.mode in ("sync", "allreduce") and position.batches % train.batches_per_step
    return bool(is_partial and position.cursor and ends_epoch(position.cursor))
