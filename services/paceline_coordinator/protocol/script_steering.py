"""One generation of a script's job, once its group stands. No I/O.

The workers pace themselves, and write the run folder. Its rules:

- They hear again and again what to do at their next boundary between two steps, and answer where they stand.
- The generation is over once all wait there. A stop counts only if they have a checkpoint of that step.
- After the loop no group is needed. The job ends when the main worker's script has ended.
"""

import math
from typing import Literal

from paceline.base.values import Json
from paceline.collective.audit import ComputedWrongly
from paceline.wire.message import Message, Outgoing
from paceline.wire.messages.scripts import ScriptStatus, Steer
from paceline_coordinator.protocol.actions import GroupBroken, Regroup
from paceline_coordinator.protocol.recovery import Recovery

_REPEAT_SECONDS = 0.25


class ScriptSteering:
    def __init__(self, recovery: Recovery) -> None:
        self.position, self.saved_step = recovery.position, recovery.committed
        self.halting = self.wants_checkpoint = False
        self._recovery, self._plan = recovery, recovery.plan
        self._statuses: dict[str, ScriptStatus] = {}
        self._sent: tuple[Steer | None, float] = None, -math.inf

    @property
    def summary(self) -> Json | None:
        return next((each.summary for each in self._statuses.values() if each.summary), None)

    @property
    def is_halted(self) -> bool:
        return self._all_wait and self._must_stop and self.saved_step >= self.position.step

    def on_message(self, message: Message) -> None:
        if isinstance(message, ScriptStatus) and message.generation == self._plan.generation:
            self._statuses[message.shard] = message
            self.position = self._recovery.position = max(
                self.position, message.position, key=lambda each: each.step
            )
            self.saved_step = max(self.saved_step, message.saved_step)

    def advance(self, now: float) -> list[Outgoing]:
        """Raises Regroup if another generation must take over."""
        if wrong := next((each.wrong for each in self._statuses.values() if each.wrong), None):
            raise ComputedWrongly(*wrong)
        if broken := next((each for each in self._statuses.values() if each.phase == "broken"), None):
            raise GroupBroken(f"{broken.shard} has lost its group")
        if self._all_wait and not self.is_halted:
            raise Regroup("the group is changing its members")
        order = Steer(generation=self._plan.generation, request=self._request())
        if order == self._sent[0] and now - self._sent[1] < _REPEAT_SECONDS:
            return []
        self._sent, self.wants_checkpoint = (order, now), False
        return [Outgoing(rank, order) for rank in self._plan.ranks]

    @property
    def _must_stop(self) -> bool:
        return self.halting or self._recovery.must_hand_over()

    @property
    def _all_wait(self) -> bool:
        return sum(each.phase == "waiting" for each in self._statuses.values()) == len(self._plan.ranks)

    def _request(self) -> Literal["train", "checkpoint", "pause", "stop"]:
        if self._must_stop:
            return "stop"
        if self.wants_checkpoint:
            return "checkpoint"
        return "pause" if self._recovery.must_regroup() else "train"
