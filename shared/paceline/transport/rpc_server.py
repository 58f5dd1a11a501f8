"""A shard's server. It takes clients' calls and trainers' requests from direct connections and from the bus.

Its handlers get each with its whole payload, and need not know the carrier.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple, Protocol

from paceline.base.errors import MessageError
from paceline.base.tasks import first
from paceline.bus.bus import Envelope
from paceline.channel.memory import BufferPool, attach, reuse_freed_memory
from paceline.service.service import Service
from paceline.transport.call_runner import CallHandler, CallRunner
from paceline.transport.direct_connection import DirectConnection
from paceline.transport.listener import ShardListener
from paceline.transport.payloads import NO_PAYLOAD, Reply, Uploads, private_buffer
from paceline.wire.message import Message
from paceline.wire.messages import parameters as requests
from paceline.wire.messages.calls import AskAgain, AskSeat, Call, CallPiece, Outcome, Window, Working
from paceline.wire.messages.parameters import PIECE_BYTES, Accepted, Declined, Push, Request
from paceline.wire.messages.shards import Order
from paceline.wire.messages.table_calls import StopServer

OrderHandler = Callable[[Envelope, Order], Awaitable[None]]

_INCOMPLETE = Declined(reason="the upload is incomplete")
_NOT_SHARED = (requests.Shared(weights=None), NO_PAYLOAD)


class PushLayout(NamedTuple):
    pool: BufferPool
    """Its buffers hold any push."""
    offset: int
    """Where the shard's part starts in a trainer's shared gradients."""
    size: int


class RequestHandler(Protocol):
    def admit(self, request: Request) -> PushLayout | Declined:
        """It is asked before any payload is read."""

    async def handle(self, request: Request, payload: memoryview = NO_PAYLOAD) -> Reply: ...

    async def after_push(self) -> None:
        """The trainer has been sent its answer."""


class RpcServer:
    def __init__(self, service: Service, calls: CallHandler, trainers: RequestHandler | None = None) -> None:
        self.stopped = asyncio.Event()
        """Set once a `StopServer` has been granted, and its answer sent."""
        self.calls = CallRunner(service.bus, calls)
        self._service, self._trainers = service, trainers
        self._call_uploads, self._push_uploads, self._push_generation = Uploads(), Uploads(), 0
        self._replying: set[asyncio.Task[None]] = set()

    async def run(self, listener: ShardListener, on_order: OrderHandler | None = None) -> None:
        await first(self._read_inbox(on_order), listener.accept(self._serve_connection))

    async def _serve_connection(self, connection: DirectConnection) -> None:
        uploads = Uploads()
        while True:
            request, size = await connection.receive_frame(idle=True)
            if isinstance(request, Call | AskAgain) and size == getattr(request, "size", 0):
                await self._serve_call(connection, request, size)
            elif isinstance(request, Request) and self._trainers:
                await _serve_request(connection, self._trainers, request, size, uploads)
            elif isinstance(request, Window) and not size:
                await connection.answer_window(request)
            else:
                raise _wrong_payload(request, size)

    async def _serve_call(self, connection: DirectConnection, call: Call | AskAgain, size: int) -> None:
        if isinstance(call, AskAgain) and not self.calls.log.find(call.line, call.serial, time.monotonic()):
            # It may still be running, and after any answer the client would write to its window.
            raise ConnectionAbortedError("a client asked about a call that has been forgotten")
        allocate = connection.window.allocate if connection.window else private_buffer
        answer, data = await self.calls.answer(call, await connection.read_payload(size), allocate)
        if isinstance(answer, Working):
            connection.replace_buffer()
        await connection.send(answer, data)
        self._note_stop(call, answer)

    async def _read_inbox(self, on_order: OrderHandler | None) -> None:
        """A job's orders and requests are taken in order. A call may take long, so it gets a task."""
        async for envelope in self._service.inbox():
            if isinstance(envelope.message, AskSeat | Call | CallPiece | AskAgain):
                task = asyncio.create_task(self._take(envelope))
                self._replying.add(task)
                task.add_done_callback(self._replying.discard)
            elif isinstance(envelope.message, Request | Order) and self._trainers:
                await self._take(envelope, on_order)
            else:
                self._service.refuse(envelope)

    async def _take(self, envelope: Envelope, on_order: OrderHandler | None = None) -> None:
        bus, message = self._service.bus, envelope.message
        try:
            if on_order and isinstance(message, Order):
                await on_order(envelope, message)
                return
            answer = await self.answer_on_bus(message)
        except MessageError as error:
            bus.refuse(str(error))
            answer = Declined(reason=str(error))
        await bus.reply(envelope, answer)
        self._note_stop(message, answer)
        if isinstance(message, Push) and self._trainers:
            await self._trainers.after_push()

    async def answer_on_bus(self, message: Message) -> Message:
        if isinstance(message, AskSeat):
            return self.calls.handler.identity()
        reuse_freed_memory()
        if isinstance(message, Request) and self._trainers:
            return await self._answer_request_on_bus(self._trainers, message)
        assert isinstance(message, Call | CallPiece | AskAgain)
        return await self._answer_call_on_bus(message)

    async def _answer_call_on_bus(self, call: Call | CallPiece | AskAgain) -> Message:
        name, payload = f"{call.line}/{call.serial}", NO_PAYLOAD
        if not isinstance(call, AskAgain) and self.calls.log.is_new(call.line, call.serial):
            offset = call.offset if isinstance(call, CallPiece) else call.size - len(call.data)
            self._call_uploads.write(name, offset, call.data, partial(private_buffer, call.size))
            if isinstance(call, Call):
                if (buffer := self._call_uploads.finish(name, call.size)) is None:
                    return _INCOMPLETE
                call, payload = call.model_copy(update={"data": b""}), buffer[: call.size]
        if isinstance(call, CallPiece):
            return Accepted()
        answer, data = await self.calls.answer(call, payload, private_buffer)
        if not isinstance(answer, Outcome):
            return answer
        at = call.offset if isinstance(call, AskAgain) else 0
        return answer.model_copy(update={"size": len(data), "data": bytes(data[at : at + PIECE_BYTES])})

    async def _answer_request_on_bus(self, handler: RequestHandler, request: Request) -> Message:
        if isinstance(layout := handler.admit(request), Declined):
            return layout
        if self._push_generation != request.generation:
            self._push_uploads, self._push_generation = Uploads(), request.generation
        match request:
            case requests.Upload():
                self._push_uploads.write(request.upload, request.offset, request.data, layout.pool.take)
                return Accepted()
            case Push(upload=str(name)):
                buffer = self._push_uploads.finish(name, layout.size)
                return (await _push(handler, request, buffer, layout))[0]
            case requests.Pull() if request.stop - request.start <= PIECE_BYTES:
                answer, data = await handler.handle(request)
                return answer.model_copy(update={"data": bytes(data)})
            case requests.PullRows() | requests.PullChanges() | requests.Write():
                return (await handler.handle(request))[0]
        raise MessageError(f"this {type(request).__name__} cannot travel on the bus")

    def _note_stop(self, request: Message, answer: Message) -> None:
        if isinstance(request, StopServer) and isinstance(answer, Outcome):
            self.stopped.set()


async def _serve_request(
    connection: DirectConnection, handler: RequestHandler, request: Request, size: int, uploads: Uploads
) -> None:
    """A request that is declined ends the connection, so that its payload need not be read."""
    if isinstance(layout := handler.admit(request), Declined):
        await connection.send(layout)
        raise ConnectionAbortedError(layout.reason)
    match request:
        case Push(shared=True) if connection.peer_memory and not size:
            reply = await handler.handle(request, connection.peer_memory[layout.offset :][: layout.size])
        case requests.Upload():
            await connection.read_into(uploads.place(request.upload, request.offset, size, layout.pool.take))
            reply = Accepted(), NO_PAYLOAD
        case Push(upload=str(name)) if not size:
            reply = await _push(handler, request, uploads.finish(name, layout.size), layout)
        case Push(shared=False) if size == layout.size:
            await connection.read_into((buffer := layout.pool.take())[:size])
            reply = await _push(handler, request, buffer, layout)
        case requests.Share() if not size:
            connection.peer_memory = attach(request.gradients) or NO_PAYLOAD
            reply = await handler.handle(request) if connection.peer_memory else _NOT_SHARED
        case requests.Pull() | requests.PullRows() | requests.PullChanges() | requests.Write() if not size:
            reply = await handler.handle(request)
        case _:
            raise _wrong_payload(request, size)
    await connection.send(*reply)
    if isinstance(request, Push):
        await handler.after_push()


async def _push(handler: RequestHandler, push: Push, buffer: memoryview | None, layout: PushLayout) -> Reply:
    if buffer is None:
        return _INCOMPLETE, NO_PAYLOAD
    reply = await handler.handle(push, buffer[: layout.size])
    if buffer:
        layout.pool.give_back(buffer)
    return reply


def _wrong_payload(message: Message, size: int) -> MessageError:
    return MessageError(f"{type(message).__name__} with a payload of {size:,} bytes")
