"""The one place that picks a plan."""

from collections.abc import Sequence

from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.data.listing.list_files import is_mixed_by_tokens
from paceline.data.order.batch_cutter import RankShare
from paceline.data.order.cursor import start_of_epoch
from paceline.data.order.plan import Plan
from paceline.data.order.stream_plan import StreamPlan
from paceline.data.order.token_mix import TokenMixPlan
from paceline.wire.cursor import Cursor

AnyPlan = Plan | TokenMixPlan | StreamPlan


def make_plan(
    config: DataConfig,
    listing: Json,
    cursor: Cursor | None = None,
    *,
    epochs: int | None = None,
    shard: RankShare | None = None,
    batches_per_step: int | None = None,
    cuts: Sequence[int] = (),
) -> AnyPlan:
    """`epochs` counts from the start of the run. By default a step has one batch for each rank."""
    if "start" in listing:
        return StreamPlan(
            config, cursor or start_of_epoch(0, 1), shard or RankShare(), batches_per_step, cuts
        )
    if not is_mixed_by_tokens(config, listing["split"]):
        return Plan(config, listing, cursor, epochs=epochs, shard=shard)
    cursor, shard = cursor or start_of_epoch(0, listing["lanes"]), shard or RankShare()
    return TokenMixPlan(config, listing, cursor, epochs, shard, batches_per_step or shard.ranks)
