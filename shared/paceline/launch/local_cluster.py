"""`LocalCluster`: parameter servers and their Redis, as children of this process."""

import asyncio
import atexit
import logging
import os
import secrets
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from paceline.base.errors import InputError, JobError, PacelineError
from paceline.base.tasks import first
from paceline.bus import keys
from paceline.bus.access import DEFAULT_JOB_ID, Access
from paceline.bus.bus import Bus
from paceline.bus.heartbeats import announce_departure, new_member_id
from paceline.bus.membership import Membership
from paceline.client.params.url import url_of
from paceline.config.table import PARTITIONS, is_rule_file
from paceline.launch.child_processes import ChildProcesses, Process
from paceline.launch.exit_report import read_last_words
from paceline.launch.redis_server import PrivateRedis
from paceline.launch.service_commands import command_of
from paceline.storage.urls import anchor

log = logging.getLogger(__name__)

_START_SECONDS = 120.0
_LOOK_SECONDS = 0.1
_MOST_FALSE_STARTS = 5
"""A shard that dies this often in a row, each time before it is ready, is given up."""


@dataclass
class _Child:
    member: str
    process: Process
    false_starts: int
    was_ready: bool = False


class LocalCluster:
    """Starts shards that any process of this user can reach at `url`, and starts again one that dies.

    They end with `close`, with the `with` block, or with this process, however it ends.

    Args:
        params: The number of shards.
        rules: The user's rules that tables may name, each as "my_file.py:MyRule".
    """

    def __init__(self, params: int = 1, *, rules: Iterable[str] = ()) -> None:
        if not (isinstance(params, int) and 1 <= params <= PARTITIONS):
            raise InputError(f"params is a number of shards from 1 to {PARTITIONS}, not {params!r}")
        self._count, self._pid = params, os.getpid()
        self._rules = [anchor(each, Path()) for each in ([rules] if isinstance(rules, str) else rules)]
        if not all(map(is_rule_file, self._rules)):
            raise InputError('name each rule as "my_file.py:MyRule"')
        self._shards: dict[int, _Child] = {}
        self._started: Future[None] = Future()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="LocalCluster", daemon=True)
        self._thread.start()
        atexit.register(self.close)
        try:
            self._started.result()
        except BaseException:
            self.close()
            raise

    @property
    def url(self) -> str:
        """All that a `ParamClient` needs. It holds secrets, so keep it out of logs and command lines."""
        return url_of(self._access)

    @property
    def pids(self) -> list[int]:
        """The process of each shard, in order."""
        return [child.process.pid for child in list(self._shards.values())]

    def close(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() == self._pid:
            self._closing.set()
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self) -> None:
        try:
            with ChildProcesses() as self._family:
                self._redis = PrivateRedis(self._family.folder)
                self._access = Access(self._redis.url, DEFAULT_JOB_ID, secrets.token_hex(16))
                self._start_redis()
                for index in range(self._count):
                    self._start_shard(index, false_starts=0)
                asyncio.run(first(self._keep_redis(), self._keep_shards()))
        except Exception as error:
            if self._started.done():
                raise
            self._started.set_exception(error)

    def _start_redis(self) -> None:
        self._server = self._family.spawn(self._redis.command, self._redis.environment, self._redis.log)
        self._redis.wait_for(self._server)

    def _start_shard(self, index: int, false_starts: int) -> None:
        member, folder = new_member_id("params"), self._family.folder
        flags = [f"--shard={index}", f"--shards={self._count}", *(f"--rule={each}" for each in self._rules)]
        own = [f"--member={member}", f"--last-words={folder / member}", f"--state={folder}"]
        command = command_of("params", "serve", *flags, *own)
        process = self._family.spawn(command, self._access.environment(), folder / f"{member}.log")
        self._shards[index] = _Child(member, process, false_starts)

    async def _keep_redis(self) -> None:
        """Until the cluster is closed."""
        deadline = time.monotonic() + _START_SECONDS
        while not self._closing.is_set():
            if not self._started.done() and time.monotonic() > deadline:
                raise JobError(f"the shards were not ready within {_START_SECONDS:g} s")
            self._family.keep_guarded()
            if self._server.poll() is not None:
                log.warning("Redis has died; starting it again")
                self._start_redis()
            await asyncio.sleep(_LOOK_SECONDS)

    async def _keep_shards(self) -> None:
        watched = set(range(self._count))
        async with self._access.bus() as bus:
            while True:
                await self._note_ready(bus, [self._shards[index] for index in watched])
                for index in sorted(watched):
                    if self._shards[index].process.poll() is not None and not await self._replace(bus, index):
                        watched.remove(index)
                await asyncio.sleep(_LOOK_SECONDS)

    async def _note_ready(self, bus: Bus, children: list[_Child]) -> None:
        if starting := [child for child in children if not child.was_ready]:
            await (membership := Membership()).catch_up(bus)
            for child in starting:
                child.was_ready = child.member in membership.working("params")
        if not self._started.done() and all(child.was_ready for child in children):
            self._started.set_result(None)

    async def _replace(self, bus: Bus, index: int) -> bool:
        """Start a dead shard again, unless a client stopped it or it cannot start."""
        dead = self._shards[index]
        if not self._started.done():
            raise self._cause(index)
        await announce_departure(bus, dead.member, crash=f"exit status {dead.process.returncode}")
        if dead.process.returncode == 0 and await bus.connection.run(
            ("EXISTS", bus.key(keys.seat(index)))
        ) == [0]:
            return False
        false_starts = 0 if dead.was_ready else dead.false_starts + 1
        if false_starts >= _MOST_FALSE_STARTS:
            log.error("giving up: %s", self._cause(index))
            return False
        log.warning("shard %d ended with exit status %d; starting it again", index, dead.process.returncode)
        self._start_shard(index, false_starts)
        return True

    def _cause(self, index: int) -> PacelineError:
        dead = self._shards[index]
        if error := read_last_words(self._family.folder / dead.member):
            return error
        tail = (self._family.folder / f"{dead.member}.log").read_text(errors="replace")[-2000:]
        return JobError(f"shard {index} ended with exit status {dead.process.returncode}:\n{tail}")
