"""A pull that the recipe's thread follows, tensor by tensor."""

import threading

from paceline.service.spans import span
from paceline_trainer.overlap.buckets import Bucket
from paceline_trainer.shard_client import ShardClient
from paceline_trainer.sparse_reads import Abandoned


class StreamedPull:
    def __init__(self, shards: ShardClient, step: int) -> None:
        self._shards, self._step = shards, step
        self._missing = set(shards.buckets)
        self._has_ended = False
        self._changed = threading.Condition()

    async def run(self) -> None:
        await self._shards.pull(self._step, self._note_arrival)

    def end(self) -> None:
        """Whatever is still missing will never come."""
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def wait_for(self, name: str) -> None:
        """For the recipe's thread, which it blocks."""

        def is_there() -> bool:
            return not any(name in bucket.names for bucket in self._missing)

        with self._changed:
            if not is_there():
                with span("weights"):
                    self._changed.wait_for(lambda: self._has_ended or is_there())
            if not is_there():
                raise Abandoned

    def _note_arrival(self, bucket: Bucket) -> None:
        with self._changed:
            self._missing.remove(bucket)
            self._changed.notify_all()
