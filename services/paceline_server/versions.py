"""Which checkpoint and which deltas take a server to a run's newest weights. No I/O.

Its rules:
- A delta is applied only to a version that it names as a base.
- A checkpoint is loaded only where deltas do not lead on, and it leads further than the server has come.
"""

from collections.abc import Mapping
from typing import NamedTuple

from paceline.checkpoint.deltas import DeltaManifest, in_time
from paceline.checkpoint.store import CheckpointId


class Version(NamedTuple):
    id: CheckpointId
    digest: str


class UpdatePlan(NamedTuple):
    checkpoint: Version | None
    """What to load first, in place of what is served."""
    deltas: list[CheckpointId]
    refused: CheckpointId | None = None
    """A newer delta, whose base is not to be had."""


def plan_update(
    served: Version | None,
    checkpoint: Version | None,
    deltas: Mapping[CheckpointId, DeltaManifest],
    *,
    waits: bool,
) -> UpdatePlan:
    """`waits` says that a delta is likely to come, which would spare loading the newest `checkpoint`."""
    if served and (chain := _chain(served, deltas)):
        return UpdatePlan(None, chain)
    newer = [each for each in deltas if not served or in_time(each) > in_time(served.id)]
    if checkpoint and not (served and (checkpoint.digest == served.digest or (waits and not newer))):
        chain = _chain(checkpoint, deltas)
        if not served or in_time([checkpoint.id, *chain][-1]) > in_time(served.id):
            return UpdatePlan(checkpoint, chain)
    return UpdatePlan(None, [], min(newer, key=in_time) if served and newer else None)


def _chain(start: Version, deltas: Mapping[CheckpointId, DeltaManifest]) -> list[CheckpointId]:
    """To the newest that can be reached. After a rollback, two lead on from one checkpoint."""
    chains: dict[str, list[CheckpointId]] = {start.digest: []}
    newest: list[CheckpointId] = []
    for delta in sorted((each for each in deltas if in_time(each) > in_time(start.id)), key=in_time):
        if reached := [chains[base] for base in deltas[delta].bases if base in chains]:
            newest = chains[deltas[delta].version] = [*min(reached, key=len), delta]
    return newest
