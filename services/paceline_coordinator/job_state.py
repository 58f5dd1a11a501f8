"""What the user has asked of the job, and where it stands."""

import asyncio
from collections import deque
from dataclasses import dataclass, field

from paceline.base.values import Json
from paceline.bus.keys import EVENTS_KEPT
from paceline.data.feed.feed import Feed
from paceline.wire.messages.shards import Position
from paceline_coordinator.protocol.pinned_run import PinnedRun


@dataclass
class Controls:
    halting: asyncio.Event = field(default_factory=asyncio.Event)
    """The job is to stop, or this coordinator to leave."""
    wants_checkpoint: bool = False


@dataclass
class JobState:
    """Generations write it, and the monitor reads it."""

    run: PinnedRun | None = None
    shards: list[str] = field(default_factory=list)
    position: Position | None = None
    feed: Feed | None = None
    """That of the training data, while there is training."""
    recent_lines: deque[Json] = field(default_factory=lambda: deque(maxlen=EVENTS_KEPT))
    """Of the metrics. An object store gets them late, and Redis may lose them."""
    accepting: set[str] = field(default_factory=set)
    """Under `train.accept_new_arithmetic`, the services whose first member is yet to set the bits anew."""
