"""The trainer service: takes orders from its inbox, and answers each.

A new order replaces the one in hand. A repeated one is not carried out again, but answered again.
"""

import asyncio
import faulthandler
import logging
import os
from collections.abc import Coroutine
from typing import Any

from paceline.base.errors import MessageError, PacelineError
from paceline.base.tasks import cancel, first
from paceline.bus.bus import Envelope
from paceline.channel.handshake import WrongSecret
from paceline.checkpoint.shard_file import DamagedCheckpoint
from paceline.config.job import TrainerJob
from paceline.data.feed.fetch import BatchGone
from paceline.service.admission import Admission
from paceline.service.service import Service
from paceline.wire.message import Message
from paceline.wire.messages import shards
from paceline.wire.messages.admission import Admit, ShutOut
from paceline.wire.messages.errors import Failed
from paceline.wire.messages.group import Join, Joined, Muster, Mustered
from paceline.wire.messages.model import AskSources, Describe, Sources
from paceline.wire.messages.training import Deal, Done, Dropped, Export, Initialize, Initialized, Raised
from paceline_trainer.malloc_tuning import keep_freed_memory
from paceline_trainer.modes.selection import TrainerSelector
from paceline_trainer.recipe_thread import RecipeThread

log = logging.getLogger(__name__)

WorkOrder = Deal | Initialize | Export | Join


async def main(service: Service, job: TrainerJob, on_disk: bool) -> None:
    faulthandler.enable()
    keep_freed_memory()
    selector = TrainerSelector(service, job, await RecipeThread.build(job, on_disk))
    trainer = TrainerService(service, selector)
    service.ready()
    await trainer.run()


class TrainerService:
    def __init__(self, service: Service, selector: TrainerSelector) -> None:
        self._service = service
        self._selector = selector
        self._admission = Admission(service, selector.known_bits)
        self._admitting: asyncio.Task[None] | None = None
        self._order: WorkOrder | None = None
        self._answer: Message | None = None
        self._work: list[asyncio.Task[None]] = []
        self._following: list[asyncio.Task[None]] = []
        self._newest_deal = (0, 0)
        self._has_joined = False
        self._mustered: tuple[int, Mustered | None] = 0, None
        self._crashed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        async def crash() -> None:
            await self._crashed

        await first(self._read_inbox(), crash())

    async def _read_inbox(self) -> None:
        async for delivery in self._service.inbox():
            match delivery.message:
                case Describe():
                    await self._service.bus.reply(delivery, self._selector.description)
                case AskSources():
                    await self._service.bus.reply(delivery, Sources(files=self._selector.sources))
                case Admit() as admit:
                    if not self._admitting or self._admitting.done():
                        self._admitting = self._start(self._admit(delivery, admit))
                case ShutOut(reason=reason):
                    self._admission.leave_out(reason)
                case Muster() as order:
                    await self._leave_group(delivery, order)
                case shards.Dismiss() if self._service.leaving.is_set():
                    return
                case shards.Order() as order if self._selector.rank:
                    self._selector.rank.on_message(order)
                case Deal() | Initialize() | Export() | Join() as order:
                    await self._take(delivery, order)
                case _:
                    self._service.refuse(delivery)

    async def _admit(self, delivery: Envelope, order: Admit) -> None:
        """In the background. A repeat that comes meanwhile is dropped."""
        self._selector.check(order.plan)
        try:
            await self._service.bus.reply(delivery, await self._admission.answer(order))
        except PacelineError as error:
            await self._service.bus.reply(delivery, Failed.of(error))

    async def _leave_group(self, delivery: Envelope, order: Muster) -> None:
        """In the background, since the batch in hand may take long. A repeat must not break the new group."""

        async def answer() -> None:
            held = await self._selector.rank.leave_group() if self._selector.rank else Mustered()
            self._mustered = order.generation, held.model_copy(update=_place_under_torchrun())
            await self._service.bus.reply(delivery, self._mustered[1])

        generation, known = self._mustered
        if order.generation == generation and known:
            await self._service.bus.reply(delivery, known)
        elif order.generation > generation and self._service.admit(order.generation):
            await cancel(*self._work)
            self._mustered, self._order = (order.generation, None), None
            self._work = [self._start(answer())]

    async def _take(self, delivery: Envelope, order: WorkOrder) -> None:
        if order == self._order:
            if self._answer:
                await self._send(delivery, self._answer)
        elif self._has_joined and not self._selector.description.identity.fits(order.plan.model):
            self._service.bus.refuse(f"{type(order).__name__} is for another model")
        elif self._is_new_order(order):
            self._selector.check(order.plan)
            self._has_joined = True
            if isinstance(order, Join):  # A cancelled task that is kept would keep the old replica.
                self._work, self._following = [*self._work, *self._following], []
            await cancel(*self._work)
            self._order, self._answer = order, None
            self._work = [self._start(self._carry_out(delivery, order))]

    def _is_new_order(self, order: WorkOrder) -> bool:
        if not self._service.admit(order.plan.generation):
            return False
        if isinstance(order, Deal | Join):
            place = (order.plan.generation, order.serial if isinstance(order, Deal) else 0)
            is_newer, self._newest_deal = place >= self._newest_deal, max(place, self._newest_deal)
            return is_newer
        return True

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def note_crash(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()) and not self._crashed.done():
                self._crashed.set_exception(error)

        task = asyncio.create_task(work)
        task.add_done_callback(note_crash)
        return task

    async def _carry_out(self, delivery: Envelope, order: WorkOrder) -> None:
        self._answer = await (self._compute(order) if isinstance(order, Deal) else self._serve(order))
        if self._answer:
            await self._send(delivery, self._answer)
        else:
            self._order = None

    async def _compute(self, deal: Deal) -> Message:
        sender: Any = {
            "trainer": self._service.member,
            "generation": deal.plan.generation,
            "serial": deal.serial,
        }
        try:
            trainer = await self._selector.trainer(deal.plan)
            outcome = await trainer.compute(deal)
        except WrongSecret:
            raise  # It is this trainer's mistake, and must not end the job.
        except PacelineError as error:
            return Raised(**sender, error=Failed.of(error))
        except (BatchGone, MessageError, OSError) as error:
            reason = str(error) or "a shard did not answer"
            log.info("dropped %s: %s", deal.task, reason)
            return Dropped(**sender, reason=reason, batch_gone=isinstance(error, BatchGone))
        return Done(**sender, **outcome._asdict(), carrier=trainer.carrier)

    async def _serve(self, order: Initialize | Export | Join) -> Message | None:
        """None if it is worth trying again when the order is repeated."""
        try:
            if isinstance(order, Join):
                return await self._join(order)
            if isinstance(order, Export):
                return await (await self._selector.trainer(order.plan)).export(order)
            await self._selector.initialize(order)
            return Initialized()
        except WrongSecret:
            raise
        except PacelineError as error:
            return Failed.of(error)
        except (MessageError, OSError) as error:
            log.warning("%s must wait: %s", type(order).__name__, str(error) or "a shard did not answer")
            return None

    async def _join(self, order: Join) -> Joined:
        try:
            rank = await self._selector.join(order)
        except DamagedCheckpoint as damage:
            return Joined(damage=str(damage))
        except OSError as error:
            return Joined(problem=str(error))
        self._following = [self._start(rank.follow_orders())]
        self._service.grace = self._service.options.checkpoint_seconds  # A rank stays for a checkpoint.
        return Joined()

    async def _send(self, delivery: Envelope, answer: Message) -> None:
        if isinstance(delivery.message, Deal):
            await self._service.bus.send(delivery.message.coordinator, answer)
        else:
            await self._service.bus.reply(delivery, answer)


def _place_under_torchrun() -> dict[str, int]:
    """Other schedulers set these variables too, where they count machines."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return {}
    return {"rank": int(os.environ["RANK"]), "world": int(os.environ["WORLD_SIZE"])}
