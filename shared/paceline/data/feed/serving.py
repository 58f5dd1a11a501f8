"""What the loader and the tokenizer share when they serve a feed."""

import traceback
from collections.abc import Awaitable
from dataclasses import dataclass

from paceline.base.errors import InputError, JobError, MessageError, PacelineError
from paceline.bus.bus import Bus, Envelope
from paceline.data.feed.store import FeedStore
from paceline.wire.message import Message
from paceline.wire.messages.data import ChunkFailed, EncodeChunk, ReadChunk
from paceline.wire.messages.errors import Failed


@dataclass(frozen=True)
class SettingsCheck:
    """Keeps a service from working under other settings than its asker's.

    Where they differ, the job is right and the service must exit, which the raised error makes it do.
    A guest cannot end a service: it is sent the error.
    """

    service: str
    fingerprint: str

    def refusal(self, theirs: str | None, *, guest: bool) -> InputError | None:
        if theirs in (None, self.fingerprint):
            return None
        if guest:
            return InputError(
                f"the {self.service} service was started with another seed or other [data] settings; "
                "connect with the job file that it was given"
            )
        raise InputError(
            f"this {self.service} was started with another seed or other [data] settings than its job; "
            "start it with the job.toml in the run folder"
        )

    async def admits(self, store: FeedStore, request: ReadChunk | EncodeChunk) -> bool:
        """Whether the feed still wants the chunk, and under these settings."""
        if not await store.wants(request.number):
            return False
        if refusal := self.refusal(request.fingerprint, guest=store.is_guest):
            await store.report(chunk_failure(request.number, refusal))
        return refusal is None


async def outcome(work: Awaitable[Message]) -> Message:
    """The answer that `work` gives, or its failure."""
    try:
        return await work
    except Exception as error:
        return failure(error)


async def reply(bus: Bus, delivery: Envelope, answer: Message) -> None:
    """An answer that is too large to send is a failure."""
    try:
        await bus.reply(delivery, answer)
    except MessageError as error:
        await bus.reply(delivery, failure(error))


def failure(error: Exception) -> Failed:
    """Reading and encoding are pure, so whatever they raise, they would raise again.

    A lack of memory is this process's own, and ends it, so that another does the work.
    """
    if isinstance(error, MemoryError):
        raise error
    if isinstance(error, PacelineError):
        return Failed.of(error)
    return Failed.of(JobError("".join(traceback.format_exception(error))))


def chunk_failure(number: int, error: Exception) -> ChunkFailed:
    return ChunkFailed(number=number, **failure(error).model_dump())
