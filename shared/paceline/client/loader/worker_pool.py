"""Runs a Loader's plan on worker processes, each served by a thread that only waits on its socket.

A lane stays with one worker, which keeps its files open. Where the lanes do not share out evenly, the
raw chunks come back and any worker encodes them. Workers are fresh interpreters, so a script needs no
`__main__` guard and nothing is forked or pickled.
"""

import logging
import os
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

import msgpack

from paceline.base.errors import JobError, error_for
from paceline.base.values import Json
from paceline.client.loader.shared_chunks import Slot
from paceline.config.data import DataConfig
from paceline.data.order.batch_cutter import RankShare
from paceline.data.order.plan import ChunkTask
from paceline.data.order.plan_selection import AnyPlan
from paceline.data.pipeline import Stream, gather_rows
from paceline.data.record_counts import RecordCounts
from paceline.data.rows import Rows
from paceline.wire.cursor import Cursor

log = logging.getLogger(__name__)

_THREAD_COUNTS = ("RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", **dict.fromkeys(_THREAD_COUNTS, "1")}
_PATIENCE = 60.0


def run_in_workers(
    config: DataConfig, seed: int, listing: Json, plan: AnyPlan, workers: int, prefetch: int, shard: RankShare
) -> Stream:
    settings = {"config": config.model_dump(mode="json", exclude_none=True), "seed": seed, "listing": listing}
    pool = _WorkerPool(plan, listing["lanes"], workers, workers * prefetch)
    try:
        pool.start(settings, shard)
        while item := pool.next():
            yield item
    finally:
        pool.close()


class _WorkerPool:
    def __init__(self, plan: AnyPlan, lanes: int, workers: int, window: int) -> None:
        self._plan, self._workers, self._window = plan, workers, window
        self._encode_where_read = lanes % workers == 0
        self._owner = os.getpid()
        self._processes: list[subprocess.Popen[bytes]] = []
        # The condition guards the plan and everything below.
        self._changed = threading.Condition()
        self._to_read: list[ChunkTask] = []
        self._to_encode: dict[int, bytes] = {}
        self._chunks: dict[int, Rows] = {}
        self._closed = False

    def start(self, settings: Json, shard: RankShare) -> None:
        environment = {**os.environ, **_ONE_THREAD, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        for index in range(self._workers):
            ours, theirs = socket.socketpair()
            with theirs:
                command = [sys.executable, "-P", "-m", "paceline.client.loader.worker", str(theirs.fileno())]
                # A session of its own keeps Ctrl-C for the training loop to handle.
                process = subprocess.Popen(
                    command,
                    pass_fds=[theirs.fileno()],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,
                )
            self._processes.append(process)
            is_shared = shard.ranks > 1 and self._encode_where_read
            slot = (
                Slot(shard.rank * self._workers + index, shard.ranks * self._workers) if is_shared else None
            )
            arguments = (index, Connection(ours.detach()), settings | {"slot": slot})
            threading.Thread(target=self._serve, args=arguments, name="paceline-loader", daemon=True).start()

    def next(self) -> tuple[Cursor, Rows] | None:
        with self._changed:
            while True:
                cut = self._plan.cut()
                self._issue()
                if cut := cut or self._plan.cut():
                    return cut.cursor, gather_rows(self._chunks, cut)
                if self._plan.finished:
                    return None
                self._check_alive()
                if not self._changed.wait(_PATIENCE):
                    log.warning("still waiting for the loader's workers to read a chunk")

    def close(self) -> None:
        if os.getpid() != self._owner:  # A forked copy must leave the workers to their owner.
            return
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for process in self._processes:
            process.kill()
            process.wait()

    def _check_alive(self) -> None:
        for process in self._processes:
            if (status := process.poll()) is not None:
                how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                raise JobError(f"a loader worker (pid {process.pid}) {how}; it may have run out of memory")

    def _issue(self) -> None:
        if tasks := self._plan.issue(self._window):
            self._to_read += tasks
            self._changed.notify_all()

    def _serve(self, index: int, connection: Connection, settings: Json) -> None:
        try:
            with connection:
                connection.send_bytes(msgpack.packb(settings))
                while job := self._next_job(index):
                    number, request = job
                    connection.send_bytes(msgpack.packb(request))
                    while not self._take_reply(number, msgpack.unpackb(connection.recv_bytes())):
                        pass
        except (EOFError, OSError):
            self._processes[index].wait()
            with self._changed:
                self._changed.notify_all()

    def _next_job(self, index: int) -> tuple[int, Json] | None:
        """Reading comes first, since other workers may be waiting to encode."""
        with self._changed:
            while not self._closed:
                if task := next((task for task in self._to_read if task.lane % self._workers == index), None):
                    self._to_read.remove(task)
                    where = [task.epoch, task.lane, task.state]
                    return task.number, {"task": where, "encode": self._encode_where_read}
                if self._to_encode:
                    number = min(self._to_encode)
                    return number, {"chunk": self._to_encode.pop(number)}
                self._changed.wait()
        return None

    def _take_reply(self, number: int, reply: Any) -> bool:
        """Whether the worker has finished with its request."""
        rows = Rows.unpack(reply["rows"]) if "rows" in reply else None
        with self._changed:
            if "error" in reply:
                self._plan.on_failed(number, error_for(*reply["error"]))
            elif rows is not None:
                self._chunks[number] = rows
                self._plan.on_encoded(number, len(rows), RecordCounts(**reply["tally"]))
            else:
                self._plan.on_read(number, reply["after"])
                if reply["chunk"] is not None:
                    self._to_encode[number] = reply["chunk"]
            self._issue()
            self._changed.notify_all()
        return reply.get("chunk", b"") is not None
