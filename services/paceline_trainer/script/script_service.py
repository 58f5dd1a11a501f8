"""Answers the coordinator for a script's worker, and passes on the main worker's steps and prints."""

import asyncio
import logging
from collections import deque
from functools import partial
from typing import NoReturn

from paceline.base.tasks import at_most, first
from paceline.bus import keys
from paceline.bus.bus import Envelope
from paceline.bus.keys import EVENTS_KEPT
from paceline.client.training.peers import BoundaryRequest
from paceline.collective.group import Group
from paceline.collective.network_interface import choose_interface
from paceline.collective.redis_store import BusStore
from paceline.config.job import ScriptJob
from paceline.service.admission import Admission
from paceline.service.script_identity import check_same_script
from paceline.service.service import Service
from paceline.wire.message import Message
from paceline.wire.messages.admission import Admit, Arithmetic, ShutOut
from paceline.wire.messages.group import Join, Joined, Muster, Mustered
from paceline.wire.messages.members import Notice
from paceline.wire.messages.scripts import DescribeScript, ScriptStatus, Steer
from paceline.wire.messages.shards import Dismiss
from paceline.wire.messages.training import Progress
from paceline_trainer.script.elastic_peers import ElasticPeers

log = logging.getLogger(__name__)

_EVENTS_SECONDS = 0.1


class ScriptService:
    def __init__(self, service: Service, job: ScriptJob) -> None:
        self._service, self._bus, self._news = service, service.bus, asyncio.Event()
        loop = asyncio.get_running_loop()
        self.wake = partial(loop.call_soon_threadsafe, self._news.set)
        self.ask_to_leave = partial(loop.call_soon_threadsafe, service.leaving.set)
        self.peers = ElasticPeers(job, self.wake)
        self.prints: deque[str] = deque(maxlen=EVENTS_KEPT)
        self._admission = Admission(service, self._known_bits)
        self._mustered = 0, Mustered()
        self._join: tuple[Join, asyncio.Future[Joined]] | None = None
        self._replying: asyncio.Task[None] | None = None
        self._published: tuple[Join | None, int] = None, 0
        """The last step on the `events` stream, as found in that generation."""

    async def claim_main(self) -> None:
        key, member = self._bus.key(keys.MAIN), self._service.member
        _, main = await self._bus.connection.run(
            ("SET", key, member, "NX", "EX", keys.TTL_SECONDS), ("GET", key)
        )
        self.peers.rank = int(main != member.encode())

    async def run(self) -> None:
        async def fail() -> None:
            await asyncio.wrap_future(self.peers.failure)

        try:
            await first(self._read_inbox(), self._report(), fail())
        finally:
            async with at_most(1):
                await self._publish()

    async def _known_bits(self, order: Admit) -> Arithmetic:
        return self.peers.arithmetic

    async def _read_inbox(self) -> None:
        service, peers = self._service, self.peers
        async for delivery in service.inbox():
            match delivery.message:
                case DescribeScript() if peers.script:
                    await self._bus.reply(delivery, peers.script)
                case Admit() as admit:
                    await self._bus.reply(delivery, await self._admission.answer(admit))
                case ShutOut(reason=reason):
                    self._admission.leave_out(reason)
                case Muster(generation=generation) if service.admit(generation):
                    if generation > self._mustered[0]:
                        self._mustered, self._join = (generation, peers.leave_group()), None
                    await self._bus.reply(delivery, self._mustered[1])
                case Join() as order if order.plan.generation == self._mustered[0]:
                    if not self._answer_join(delivery, order):
                        log.warning("the run has gone on without this worker, which starts again")
                        return
                case Steer(generation=generation, request=request) if generation == self._mustered[0]:
                    peers.request = max(peers.request, BoundaryRequest[request.upper()])
                    await self._send_status()
                case Dismiss() if service.leaving.is_set():
                    return
                case Muster() | Join() | Steer() | Dismiss():
                    pass
                case _:
                    service.refuse(delivery)

    def _answer_join(self, delivery: Envelope, order: Join) -> bool:
        """In the background, since the next `Muster` must be able to end the wait."""
        service, plan = self._service, order.plan
        if not self._join:
            assert self.peers.script
            check_same_script(self.peers.script.model.identity, plan.model)
            choose_interface(service.options)
            group = Group(
                BusStore(self._bus, plan.generation), plan.ranks.index(service.member), len(plan.ranks)
            )
            if not (answer := self.peers.request_join(order, group)):
                return False
            self._join, service.grace = (
                (order, asyncio.wrap_future(answer)),
                service.options.checkpoint_seconds,
            )

        async def reply(answer: asyncio.Future[Joined]) -> None:
            await self._bus.reply(delivery, await asyncio.shield(answer))

        if self._replying:
            self._replying.cancel()
        self._replying = asyncio.create_task(reply(self._join[1]))
        return True

    async def _report(self) -> NoReturn:
        service, peers = self._service, self.peers
        while True:
            async with at_most(_EVENTS_SECONDS):
                await self._news.wait()
            has_news = self._news.is_set()
            self._news.clear()
            if (
                peers.script
                and not peers.summary
                and not ((beat := service.heartbeats.heartbeat).ready or beat.left_out)
            ):
                service.ready()
            await self._publish()
            if has_news:
                await self._send_status()
            if peers.phase == "after the loop" and not peers.is_main:
                service.heartbeats.update(ready=False)

    async def _send_status(self) -> None:
        if not (self._join and self._join[1].done()):
            return
        order, peers = self._join[0], self.peers
        phase, summary = peers.phase, peers.summary
        if has_ended := phase == "ended" and summary:
            await self._publish()
        status = ScriptStatus(
            shard=self._service.member,
            generation=order.plan.generation,
            phase=phase,
            position=peers.position,
            saved_step=peers.saved_step,
            wrong=peers.wrong,
            summary=summary.model_dump() if has_ended and summary else None,
        )
        await self._bus.send(order.coordinator, status)

    async def _publish(self) -> None:
        """A new main worker begins with the steps that the last one has not passed on."""
        events: list[Message] = []
        if self._join and self.peers.is_main:
            order = self._join[0]
            if self._published[0] is not order:
                known = (each.message for each in reversed(await self._bus.history(keys.EVENTS)))
                last = next((each.line["step"] for each in known if isinstance(each, Progress)), 0)
                self._published = order, min(last, order.position.step)
            while self.peers.lines:
                line, total = self.peers.lines.popleft()
                if line["step"] > self._published[1]:
                    events.append(Progress(run=order.seat.run, line=line, total_steps=total))
        events += (Notice(text=self.prints.popleft()) for _ in range(len(self.prints)))
        if commands := [
            each for event in events for each in self._bus.append(keys.EVENTS, event, keep=EVENTS_KEPT)
        ]:
            await self._bus.connection.run(*commands)
