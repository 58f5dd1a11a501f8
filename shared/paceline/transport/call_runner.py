"""Runs each call of a `ParamClient` once, however often it arrives, and keeps its answer for the repeats."""

import asyncio
import logging
import time
import traceback
from typing import Protocol

from paceline.base.errors import JobError, MessageError, PacelineError
from paceline.bus.bus import Bus
from paceline.channel.blocking_or_async import run_blocking
from paceline.transport.call_deduplication import CallLog
from paceline.transport.payloads import NO_PAYLOAD, Allocator, Reply
from paceline.wire.codec import decode, encode
from paceline.wire.messages.calls import AskAgain, Call, SeatHeld, Working
from paceline.wire.messages.errors import Failed
from paceline.wire.messages.parameters import Declined

log = logging.getLogger(__name__)

Answers = dict[str, tuple[int, str]]
"""By caller, the serial of a call and its encoded answer."""

_FORGOTTEN = Failed(cause="the shard no longer has the answer to this call, and will not repeat it")


class CallHandler(Protocol):
    def identity(self) -> SeatHeld: ...

    def is_quick(self, call: Call) -> bool:
        """Whether `handle`, if called now, would end within a few milliseconds and without a wait."""

    async def handle(self, call: Call, payload: memoryview, allocate: Allocator) -> Reply:
        """The payload may be the client's own memory, which is read-only. Keep no view of it."""


class CallRunner:
    def __init__(self, bus: Bus, handler: CallHandler) -> None:
        self._bus, self.handler = bus, handler
        self.log: CallLog[asyncio.Future[Reply]] = CallLog()

    async def answer(self, request: Call | AskAgain, payload: memoryview, allocate: Allocator) -> Reply:
        if isinstance(request, Call) and self.log.is_new(request.line, request.serial):
            slot = self.handler.identity().seat
            if not slot or (slot.index, slot.count) != (request.shard, request.shards):
                return Declined(reason=f"it is not shard {request.shard} of {request.shards}"), NO_PAYLOAD
            run = self._run(request, payload, allocate)
            begun = _done(run_blocking(run)) if self.handler.is_quick(request) else asyncio.create_task(run)
            self.log.add(request.line, request.serial, begun, time.monotonic())
        if not (work := self.log.find(request.line, request.serial, time.monotonic())):
            return _FORGOTTEN, NO_PAYLOAD
        if not work.done():
            await asyncio.wait([work], timeout=request.patience)
        return work.result() if work.done() else (Working(), NO_PAYLOAD)

    def last_answers(self) -> Answers:
        """For the shard's next process. An answer with a payload is to a read, which can be run again."""
        return {
            caller: (serial, encode(work.result()[0]).hex())
            for caller, (serial, work) in self.log.latest().items()
            if work.done() and not work.cancelled() and not work.result()[1]
        }

    def restore_answers(self, answers: Answers) -> None:
        for caller, (serial, answer) in answers.items():
            self.log.add(caller, serial, _done((decode(bytes.fromhex(answer)), NO_PAYLOAD)), time.monotonic())

    async def _run(self, call: Call, payload: memoryview, allocate: Allocator) -> Reply:
        try:
            return await self.handler.handle(call, payload, allocate)
        except PacelineError as error:
            failed = Failed.of(error)
        except MessageError as error:
            self._bus.refuse(str(error))
            failed = Failed(cause=f"shard {call.shard} refused {type(call).__name__}: {error}")
        except Exception:  # Most likely, a user's rule has raised.
            log.exception("%s failed", type(call).__name__)
            failed = Failed.of(JobError(f"on shard {call.shard}:\n{traceback.format_exc().rstrip()}"))
        return failed, NO_PAYLOAD


def _done(reply: Reply) -> asyncio.Future[Reply]:
    future: asyncio.Future[Reply] = asyncio.Future()
    future.set_result(reply)
    return future
