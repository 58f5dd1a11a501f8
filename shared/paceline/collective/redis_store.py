"""Where ranks tell each other their addresses: a hash in the job's Redis, so that no further port is open."""

import asyncio
import time
from datetime import timedelta
from typing import Any

from torch import distributed
from torch._C._distributed_c10d import Store

from paceline.bus import keys
from paceline.bus.bus import Bus
from paceline.bus.pipeline import Command

_POLL_SECONDS = 0.01


class BusStore(Store):
    """It is made on the event loop, and used from other threads."""

    def __init__(self, bus: Bus, generation: int) -> None:
        super().__init__()
        self.is_closed = False
        self._bus, self._key = bus, bus.key(f"{keys.GROUP}:{generation}")
        self._loop = asyncio.get_running_loop()

    def set(self, key: str, value: str | bytes) -> None:
        self._run(("HSET", self._key, key, value), ("EXPIRE", self._key, keys.TTL_SECONDS))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return bytes(self._run(("HGET", self._key, key)))

    def add(self, key: str, value: int) -> int:
        return int(self._run(("HINCRBY", self._key, key, value), ("EXPIRE", self._key, keys.TTL_SECONDS)))

    def check(self, names: list[str]) -> bool:
        """NCCL's watchdog keeps asking, and must not be held up or raised at."""
        return not self.is_closed and None not in self._run(("HMGET", self._key, *names))

    def wait(self, names: list[str], timeout: timedelta | None = None) -> None:
        """With no timeout: a rank may take long to build its model, and the coordinator knows if it lives."""
        while not self.check(names):
            if self.is_closed:
                raise distributed.DistStoreError("another rank did not come")
            time.sleep(_POLL_SECONDS)

    def _run(self, *commands: Command) -> Any:
        return asyncio.run_coroutine_threadsafe(self._bus.connection.run(*commands), self._loop).result()[0]
