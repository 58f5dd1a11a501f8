"""A Redis stream. A position is an entry's id, and how many entries had been added by then."""

import asyncio
import os
from typing import Any

from redis.asyncio import Redis

from paceline.base.errors import InputError, JobError
from paceline.base.tasks import at_most
from paceline.base.worker_thread import WorkerThread
from paceline.bus.connection import RedisConnection
from paceline.data.base_kind import Kind
from paceline.data.dict_records import block_of, stand_in_file
from paceline.data.formats.base import Query
from paceline.data.records import NOT_UTF8
from paceline.data.stream.base import WAY_ON, Polled
from paceline.storage.urls import with_secrets

_ANSWER_SECONDS = 5.0


class RedisStream:
    poll_seconds = 0.02

    def __init__(self, kind: Kind, query: Query) -> None:
        self._kind, self._query, self._name = kind, query, str(query.config.stream)
        named = query.config.stream_url
        if not (
            url := with_secrets(named, "data.stream_url") if named else os.environ.get("PACELINE_REDIS_URL")
        ):
            raise InputError("data.stream needs its server; set data.stream_url or PACELINE_REDIS_URL")
        self._connection, self._file = RedisConnection(url), stand_in_file(f"stream {self._name}", query)
        self._loop, self._thread = asyncio.new_event_loop(), WorkerThread("stream")

    def start(self) -> list[Any]:
        if (answer := self._ask("0-0", 1)) is None:
            raise InputError(f"data.stream: Redis at {self._connection.address} does not answer")
        if not (info := answer[0]):
            return ["0-0", 0]
        if self._query.config.stream_start == "newest":
            return [info["last-generated-id"].decode(), info["entries-added"]]
        return ["0-0", info["entries-added"] - info["length"]]

    def poll(self, position: list[Any], most: int) -> Polled | None:
        """While the server is away, nothing is new."""
        last, count = position
        if (answer := self._ask(last, most)) is None:
            return None
        info, entries = answer
        self._check_none_lost(info, last, count)
        if not entries:
            return None
        newest = entries[-1][0]
        block = block_of(
            self._kind, self._query, self._file, [_decoded(each) for _, each in entries], count + 1
        )
        total = info["entries-added"] if newest == info["last-generated-id"] else count + len(entries)
        return Polled(
            self._file, block, len(entries), [newest.decode(), total], _parsed(newest.decode())[0] / 1000
        )

    def close(self) -> None:
        self._thread.submit(self._loop.run_until_complete, self._connection.close()).result()
        self._loop.close()
        self._thread.close()

    def _check_none_lost(self, info: dict[str, Any], last: str, count: int) -> None:
        if (added := info.get("entries-added", 0)) < count:
            raise JobError(
                f"the stream {self._name} has had {added:,} entries, and the run has read "
                f"{count:,}; it was deleted, or its Redis has lost it. {WAY_ON}"
            )
        first = info.get("first-entry")
        has_last = first and _parsed(first[0].decode()) <= _parsed(last)
        if info and not has_last and (gone := added - info["length"] - count) > 0:
            raise JobError(
                f"the stream {self._name} was trimmed past the run's place, and {gone:,} entries that "
                f"it needs are gone. Trim only what is before the last checkpoint. {WAY_ON}"
            )

    def _ask(self, after: str, most: int) -> tuple[dict[str, Any], list[Any]] | None:
        """What the stream says of itself and its next entries, at one moment."""

        async def both(redis: Redis) -> list[Any]:
            commands = redis.pipeline()
            commands.type(self._name)
            commands.xinfo_stream(self._name)
            commands.xrange(self._name, f"({after}", count=most)
            return await commands.execute(raise_on_error=False)

        async def ask() -> list[Any] | None:
            async with at_most(_ANSWER_SECONDS):
                return await self._connection.call(both)
            return None

        if (answers := self._thread.submit(self._loop.run_until_complete, ask()).result()) is None:
            return None
        if answers[0] == b"none":
            return {}, []
        if error := next((each for each in answers if isinstance(each, Exception)), None):
            raise InputError(f"data.stream: cannot read {self._name}: {error}")
        return answers[1], answers[2]


def _parsed(entry_id: str) -> tuple[int, ...]:
    return tuple(map(int, entry_id.split("-")))


def _decoded(fields: dict[bytes, bytes]) -> Any:
    try:
        return {name.decode(): value.decode() for name, value in fields.items()}
    except UnicodeDecodeError:
        return NOT_UTF8
