"""`LocalCluster`: parameter servers and their Redis, as children of this process."""

import asyncio
import atexit
import logging
import math
import os
import secrets
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Self

from paceline.base.errors import InputError, JobError
from paceline.base.tasks import first
from paceline.base.user_code import names_code
from paceline.bus import keys
from paceline.bus.access import DEFAULT_JOB_ID, Access
from paceline.bus.bus import Bus
from paceline.bus.heartbeats import announce_departure, new_member_id
from paceline.bus.membership import Membership
from paceline.client.params.url import url_of
from paceline.config.table import PARTITIONS
from paceline.launch.redis_server import PrivateRedis
from paceline.launch.service_commands import ERROR_FILE_FLAG, command_of
from paceline.launch.supervision.child_processes import ChildProcesses
from paceline.launch.supervision.restart_policy import ProcessSlot, RestartPolicy
from paceline.launch.supervision.supervisor import SupervisedProcess, Supervisor
from paceline.storage.urls import anchor

log = logging.getLogger(__name__)

_START_SECONDS = 120.0
_POLL_SECONDS = 0.1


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
        if not all(map(names_code, self._rules)):
            raise InputError('name each rule as "my_file.py:MyRule"')
        self._pids = [0] * params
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
        return list(self._pids)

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
            with ChildProcesses() as self._group:
                self._redis = PrivateRedis(self._group.folder)
                self._access = Access(self._redis.url, DEFAULT_JOB_ID, secrets.token_hex(16))
                asyncio.run(self._supervise())
        except Exception as error:
            if self._started.done():
                raise
            self._started.set_exception(error)

    async def _supervise(self) -> None:
        """Redis has a supervisor of its own, since a shard's exit cannot be handled while Redis is away."""
        # A frozen process is never killed here, since a shard's rows would be lost with it.
        policies = [RestartPolicy(each, {}, math.inf) for each in ({"redis": 1}, {"params": self._count})]
        redis = Supervisor(policies[0], self._start_redis, log.warning, self._group)
        shards = Supervisor(policies[1], self._start_shard, log.warning)
        async with self._access.bus() as bus:
            await first(
                self._restart_redis(redis),
                self._restart_shards(shards, bus),
                self._note_ready_shards(shards, bus),
                self._wake_until_closed(redis, shards),
            )

    def _start_redis(self, slot: ProcessSlot) -> SupervisedProcess:
        process = self._group.spawn(self._redis.command, self._redis.environment, self._redis.log)
        self._redis.wait_for(process)
        return SupervisedProcess(slot, slot.name, process, self._redis.log)

    def _start_shard(self, slot: ProcessSlot) -> SupervisedProcess:
        member, folder = new_member_id("params"), self._group.folder
        log_file, error_file = folder / f"{member}.log", folder / f"{member}.error"
        flags = [f"--shard={slot.index}", f"--shards={self._count}", f"--member={member}"]
        flags += [f"--state={folder}", "--no-journal", f"{ERROR_FILE_FLAG}={error_file}"]
        command = command_of("params", "serve", *flags, *(f"--rule={each}" for each in self._rules))
        process = self._group.spawn(command, self._access.environment(), log_file)
        self._pids[slot.index] = process.pid
        return SupervisedProcess(slot, member, process, log_file, error_file)

    async def _restart_redis(self, redis: Supervisor) -> None:
        while True:
            child = await redis.next_exit()
            redis.policy.note_progress(child.slot)  # It had started, or `wait_for` would have raised.
            redis.handle_exit(child)

    async def _restart_shards(self, shards: Supervisor, bus: Bus) -> None:
        while True:
            child = await shards.next_exit()
            if not self._started.done():
                raise child.reported_error() or JobError(f"shard {child.slot.index} {child.explain_exit()}")
            await announce_departure(bus, child.member, child.crash)
            is_registered = ("EXISTS", bus.key(keys.shard_lease(child.slot.index)))
            if not child.crash and await bus.connection.run(is_registered) == [0]:
                continue  # A client has stopped it.
            child.error_file = None  # With no call to raise it from, an error counts as a crash.
            if error := shards.handle_exit(child):
                log.error("giving up: %s", error)

    async def _note_ready_shards(self, shards: Supervisor, bus: Bus) -> None:
        ready: set[str] = set()
        while True:
            if starting := [child for child in shards.running if child.member not in ready]:
                await (membership := Membership()).catch_up(bus)
                for child in (each for each in starting if each.member in membership.working("params")):
                    ready.add(child.member)
                    shards.policy.note_progress(child.slot)
            if len(ready) == self._count and not self._started.done():
                self._started.set_result(None)
            await asyncio.sleep(_POLL_SECONDS)

    async def _wake_until_closed(self, *supervisors: Supervisor) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not self._closing.is_set():
            if not self._started.done() and time.monotonic() > deadline:
                raise JobError(f"the shards were not ready within {_START_SECONDS:g} s")
            for supervisor in supervisors:
                supervisor.wake()
            await asyncio.sleep(_POLL_SECONDS)
