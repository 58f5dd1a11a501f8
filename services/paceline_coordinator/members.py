"""Requests to the job's other members."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from paceline.base.tasks import cancel
from paceline.bus.membership import MemberGone, Membership
from paceline.service.service import Service
from paceline.wire.message import Message

T = TypeVar("T")
M = TypeVar("M", bound=Message)

_PATIENCE_SECONDS = 3.0


class Members:
    def __init__(self, service: Service) -> None:
        self.service, self.bus, self.membership = service, service.bus, Membership()
        self.listener: Callable[[Message], None] | None = None
        """Where the unasked reports of trainers and shards go."""

    async def ask(self, member: str, message: Message, expect: type[M]) -> M:
        """Raises MemberGone if the member leaves or falls silent first."""
        return await self.membership.while_live(
            member, self.bus.request(member, message, expect, resend=1), _PATIENCE_SECONDS
        )

    async def ask_a_trainer(self, message: Message, expect: type[M], *, or_on_trial: bool = False) -> M:
        return await self.with_a_trainer(
            lambda trainer: self.ask(trainer, message, expect), or_on_trial=or_on_trial
        )

    async def with_a_trainer(
        self, work: Callable[[str], Coroutine[Any, Any, T]], *, or_on_trial: bool = False
    ) -> T:
        """Work that any trainer can do. One may be stuck in an old batch, so others join in after a while."""
        begun: dict[asyncio.Task[T], str] = {}
        try:
            while True:
                trainers = (
                    self.membership.working("trainer", or_on_trial=or_on_trial)
                    if begun
                    else await self.membership.wait_for("trainer", or_on_trial=or_on_trial)
                )
                if idle := [trainer for trainer in trainers if trainer not in begun.values()]:
                    begun[asyncio.create_task(work(idle[0]))] = idle[0]
                patience = _PATIENCE_SECONDS * len(begun) ** 2
                done, _ = await asyncio.wait(begun, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    del begun[task]
                    with suppress(MemberGone):
                        return task.result()
        finally:
            await cancel(*begun)
