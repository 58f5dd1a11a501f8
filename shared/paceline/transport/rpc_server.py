"""Takes the calls of `ParamClient`s from either carrier, and has each carried out once."""

import asyncio
import logging
import time
import traceback
from contextlib import closing
from typing import Protocol

from paceline.base.errors import JobError, MessageError, PacelineError
from paceline.bus.bus import Bus, Envelope
from paceline.channel.blocking_or_async import run_blocking
from paceline.channel.connection import Connection
from paceline.channel.memory import allocate, reuse_freed_memory
from paceline.transport.call_deduplication import CallLog
from paceline.transport.direct_connection import NOTHING, Express
from paceline.transport.shared_window import Room, private_room
from paceline.wire.codec import decode, encode
from paceline.wire.message import Message
from paceline.wire.messages.calls import (
    AskAgain,
    AskSeat,
    Call,
    CallPiece,
    OnLine,
    Outcome,
    SeatHeld,
    Window,
    Working,
)
from paceline.wire.messages.errors import Failed
from paceline.wire.messages.parameters import PIECE_BYTES, Accepted, Declined
from paceline.wire.messages.table_calls import StopServer

log = logging.getLogger(__name__)

Reply = tuple[Message, memoryview]

_KEPT_BUFFER_BYTES = 8 << 20
"""A connection reuses its buffer up to this size, since fresh pages are several times slower."""
_LET_GO = Failed(cause="the shard no longer has the answer to this call, and will not repeat it")


class CallHandler(Protocol):
    def seat(self) -> SeatHeld: ...

    def is_brief(self, call: Call) -> bool:
        """Whether `carry_out`, if called now, would end within a few milliseconds and without a wait."""

    async def carry_out(self, call: Call, payload: memoryview, room: Room) -> Reply:
        """The payload may be the client's own memory, which is read-only. Keep no view of it."""


class RpcServer:
    def __init__(self, bus: Bus, host: CallHandler) -> None:
        self.stopped = asyncio.Event()
        """Set once a `StopServer` has been granted, and its answer sent."""
        self._bus, self._host = bus, host
        self._calls: CallLog[asyncio.Future[Reply]] = CallLog()
        self._uploads: CallLog[PartialPayload] = CallLog()
        self._replying: set[asyncio.Task[None]] = set()

    def on_bus(self, delivery: Envelope) -> bool:
        """Whether the message is a client's. If so, it is answered in the background."""
        if is_ours := isinstance(delivery.message, AskSeat | Call | CallPiece | AskAgain):
            task = asyncio.create_task(self._reply_on_bus(delivery))
            self._replying.add(task)
            task.add_done_callback(self._replying.discard)
        return is_ours

    def last_answers(self) -> dict[str, tuple[int, str]]:
        """For a successor. An answer with a payload is to a read, which can as well be made again."""
        latest = self._calls.latest().items()
        replies = {
            line: (serial, *work.result())
            for line, (serial, work) in latest
            if work.done() and not work.cancelled()
        }
        return {
            line: (serial, encode(answer).hex())
            for line, (serial, answer, data) in replies.items()
            if not data
        }

    def remember(self, answers: dict[str, tuple[int, str]]) -> None:
        for line, (serial, answer) in answers.items():
            ended: asyncio.Future[Reply] = asyncio.Future()
            ended.set_result((decode(bytes.fromhex(answer)), NOTHING))
            self._calls.enter(line, serial, ended, time.monotonic())

    async def converse(self, admitted: Connection, first: tuple[Message, int] | None = None) -> None:
        """`first` is a frame whose message has been read already."""
        with closing(Express(admitted.detach())) as connection:
            await self._converse(connection, first)

    async def _converse(self, connection: Express, first: tuple[Message, int] | None) -> None:
        buffer = NOTHING
        while True:
            (request, size), first = first or await connection.next_frame(), None
            if isinstance(request, Window) and not size:
                await connection.answer_window(request)
                continue
            if not isinstance(request, Call | AskAgain) or size != getattr(request, "size", 0):
                raise MessageError(f"{type(request).__name__} with a payload of {size:,} bytes")
            if isinstance(request, AskAgain) and not self._work_of(request):
                # It may still be under way, and after any answer the client would write to its window.
                raise ConnectionAbortedError("a client asked about a call that has been let go")
            if not (payload := connection.take_shared()):
                buffer = buffer if size <= len(buffer) else private_room(size)
                await connection.read_into(payload := buffer[:size])
            reply = await self._answer(request, payload, connection.room)
            if len(buffer) > _KEPT_BUFFER_BYTES or isinstance(reply[0], Working):
                buffer = NOTHING
            await connection.send(*reply)
            self._note_answered(request, reply[0])
            del reply, payload

    async def _reply_on_bus(self, delivery: Envelope) -> None:
        try:
            answer = await self._answer_on_bus(delivery.message)
        except MessageError as error:
            self._bus.refuse(str(error))
            answer = Declined(reason=str(error))
        await self._bus.reply(delivery, answer)
        self._note_answered(delivery.message, answer)

    async def _answer_on_bus(self, request: Message) -> Message:
        payload, offset = NOTHING, 0
        match request:
            case CallPiece():
                if self._calls.is_new(request.line, request.serial):
                    self._upload_of(request, request.size).write(request.offset, request.data)
                return Accepted()
            case Call() if self._calls.is_new(request.line, request.serial):
                if declined := self._misdirected(request):
                    return declined
                payload = self._upload_of(request, request.size).finish(request.data)
                request = request.model_copy(update={"data": b""})
            case AskAgain():
                offset = request.offset
        if not isinstance(request, Call | AskAgain):
            return self._host.seat()
        answer, data = await self._answer(request, payload, private_room)
        if not isinstance(answer, Outcome):
            return answer
        return answer.model_copy(
            update={"size": len(data), "data": bytes(data[offset : offset + PIECE_BYTES])}
        )

    def _upload_of(self, part: OnLine, size: int) -> "PartialPayload":
        reuse_freed_memory()
        if self._uploads.is_new(part.line, part.serial):
            self._uploads.enter(part.line, part.serial, PartialPayload(size), time.monotonic())
        if upload := self._uploads.find(part.line, part.serial, time.monotonic()):
            return upload
        raise MessageError("the line has gone on to a later call")

    async def _answer(self, request: Call | AskAgain, payload: memoryview, room: Room) -> Reply:
        if isinstance(request, Call) and self._calls.is_new(request.line, request.serial):
            if declined := self._misdirected(request):
                return declined, NOTHING
            begun = self._begin(request, payload, room)
            self._calls.enter(request.line, request.serial, begun, time.monotonic())
        if not (work := self._work_of(request)):
            return _LET_GO, NOTHING
        if not work.done():
            await asyncio.wait([work], timeout=request.patience)
        return work.result() if work.done() else (Working(), NOTHING)

    def _begin(self, call: Call, payload: memoryview, room: Room) -> asyncio.Future[Reply]:
        work = self._carry_out(call, payload, room)
        if not self._host.is_brief(call):
            return asyncio.create_task(work)
        ended: asyncio.Future[Reply] = asyncio.Future()
        ended.set_result(run_blocking(work))
        return ended

    def _work_of(self, request: OnLine) -> asyncio.Future[Reply] | None:
        return self._calls.find(request.line, request.serial, time.monotonic())

    def _misdirected(self, call: Call) -> Declined | None:
        seat = self._host.seat().seat
        if seat and (seat.index, seat.count) == (call.shard, call.shards):
            return None
        return Declined(reason=f"it is not shard {call.shard} of {call.shards}")

    async def _carry_out(self, call: Call, payload: memoryview, room: Room) -> Reply:
        try:
            return await self._host.carry_out(call, payload, room)
        except PacelineError as error:
            return Failed.of(error), NOTHING
        except MessageError as error:
            self._bus.refuse(str(error))
            return Failed(cause=f"shard {call.shard} refused {type(call).__name__}: {error}"), NOTHING
        except Exception:  # A user's rule, most likely.
            log.exception("%s failed", type(call).__name__)
            return Failed.of(JobError(f"on shard {call.shard}:\n{traceback.format_exc().rstrip()}")), NOTHING

    def _note_answered(self, request: Message, answer: Message) -> None:
        if isinstance(request, StopServer) and isinstance(answer, Outcome):
            self.stopped.set()


class PartialPayload:
    """A payload that comes in pieces, in order, each perhaps more than once."""

    def __init__(self, size: int) -> None:
        self._size, self._filled = size, 0
        self._memory = allocate(size) if size > _KEPT_BUFFER_BYTES else private_room(size)

    def write(self, offset: int, data: bytes) -> None:
        if not 0 <= offset <= self._filled or offset + len(data) > self._size:
            raise MessageError("a piece of the payload is missing, or reaches past its end")
        if offset + len(data) > self._filled:
            self._memory[offset : offset + len(data)] = data
            self._filled = offset + len(data)

    def finish(self, last: bytes) -> memoryview:
        self.write(self._size - len(last), last)
        memory, self._memory = self._memory, NOTHING
        return memory
