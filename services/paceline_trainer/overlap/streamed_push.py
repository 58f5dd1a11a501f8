"""Uploads each bucket of a gradient as soon as the backward pass has filled it.

A gradient that grows after its bucket has left, as under reentrant checkpointing, makes the bucket leave
again. Nothing counts on a shard until the `Push` that follows.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from paceline.base.tasks import cancel, together
from paceline.model.placement import Placement
from paceline.service.spans import span
from paceline_trainer.overlap.buckets import Bucket
from paceline_trainer.shard_client import ShardClient

T = TypeVar("T")
_Filled = tuple[Bucket, Callable[[], None] | None]
"""With what waits for a GPU to finish copying into it."""


class StreamedPush:
    def __init__(self, shards: ShardClient, step: int, placement: Placement) -> None:
        self._shards, self._step, self._placement = shards, step, placement
        self._loop = asyncio.get_running_loop()
        self._unwritten = {bucket: set(bucket.names) for bucket in shards.buckets}
        self._filled: dict[int, asyncio.Queue[_Filled | None]] = {
            bucket.shard: asyncio.Queue() for bucket in shards.buckets
        }
        """By shard, so that none waits for another."""

    def note_written(self, name: str) -> None:
        """For the recipe's thread."""
        for bucket, unwritten in self._unwritten.items():
            if name in bucket.names:
                unwritten.discard(name)
                if not unwritten:
                    filled = bucket, self._placement.copies_so_far()
                    self._loop.call_soon_threadsafe(self._filled[bucket.shard].put_nowait, filled)

    async def during(self, computing: Coroutine[Any, Any, T]) -> T:
        """When it returns, all is uploaded, with the buffers and the parameters that got no gradient."""
        uploading = asyncio.create_task(together(*map(self._upload, self._filled.values())))
        try:
            result = await computing
            for bucket in (bucket for bucket, unwritten in self._unwritten.items() if unwritten):
                self._filled[bucket.shard].put_nowait((bucket, None))
            for queue in self._filled.values():
                queue.put_nowait(None)
            with span("push", self._step + 1):
                await uploading
            return result
        finally:
            await cancel(uploading)

    async def _upload(self, queue: "asyncio.Queue[_Filled | None]") -> None:
        while filled := await queue.get():
            bucket, wait = filled
            if wait:
                await asyncio.to_thread(wait)
            await self._shards.upload(self._step, bucket)
