"""metrics.jsonl: one line for each step in the weights, and no step twice.

Each generation starts a file of its own, with the lines up to its first step, and puts it in the old one's
place. A fenced coordinator that wakes up appends to a file that nobody sees.

On a local disk a line is in place when `append` returns. An object store gets the whole file at each
`publish`; the lines in between are on the `events` stream, from which a successor takes them.
"""

import itertools
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import BinaryIO

import orjson

from paceline.base.values import Json
from paceline.checkpoint.run_folder import METRICS
from paceline.storage.folder import Folder, temporary_path_for

_TAIL_BYTES = 1 << 20
_BLOCK_LINES = 1024


class MetricsLog:
    def __init__(self, folder: Folder, step: int, recent: Iterable[Json]) -> None:
        """Keep the lines up to `step`, from the file and then from `recent`."""
        self.last_step = 0
        self._folder = folder
        self._path = folder.local_path(METRICS)
        self._lock = threading.Lock()
        self._file: BinaryIO = tempfile.TemporaryFile()  # noqa: SIM115
        for line in itertools.chain(_parse(self._copy_blocks(folder.lines(METRICS), step)), recent):
            if self.last_step < line["step"] <= step:
                self._write(line)
        self.publish()

    def append(self, line: Json) -> None:
        with self._lock:
            self._write(line)
            self._file.flush()

    def publish(self) -> None:
        """Make every line so far durable."""
        if self._path is None:
            with self._folder.writer(METRICS) as target:
                self._copy_to(target, self._size())
            return
        with self._lock:
            if not (
                self._path.exists() and os.path.samestat(self._path.stat(), os.fstat(self._file.fileno()))
            ):
                self._file.flush()
                draft = temporary_path_for(self._path)
                successor = draft.open("w+b")
                self._copy_to(successor, self._file.tell())
                successor.flush()
                os.fsync(successor.fileno())
                draft.replace(self._path)
                self._file.close()
                self._file = successor
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _copy_blocks(self, lines: Iterator[bytes], step: int) -> Iterator[bytes]:
        """Parsing every line would delay each recovery of a long run. Returns the lines that are left."""
        while block := list(itertools.islice(lines, _BLOCK_LINES)):
            text, last = b"".join(block), next(_parse(block[-1:]), None)
            has_hole = b"\0" in text  # As a loss of power leaves one.
            if not last or last["step"] > step or has_hole or not text.endswith(b"\n"):
                break
            self._file.write(text)
            self.last_step = last["step"]
        return itertools.chain(block, lines)

    def _write(self, line: Json) -> None:
        self._file.write(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE))
        self.last_step = line["step"]

    def _size(self) -> int:
        with self._lock:
            self._file.flush()
            return self._file.tell()

    def _copy_to(self, target: BinaryIO, size: int) -> None:
        for at in range(0, size, 1 << 20):
            target.write(os.pread(self._file.fileno(), min(1 << 20, size - at), at))


def read_metrics(folder: Folder) -> Iterator[Json]:
    return _parse(folder.lines(METRICS))


def _parse(lines: Iterable[bytes]) -> Iterator[Json]:
    for line in lines:
        try:
            yield orjson.loads(line)
        except orjson.JSONDecodeError:
            return  # A crash cut it short.


def last_validation(folder: Folder) -> Json:
    """The last line that has one, if it is near the end. By default they are at most 1,000 steps apart."""
    tail = folder.read(METRICS, -_TAIL_BYTES) or b""
    found = tail.rfind(b'"validation_', 0, max(tail.rfind(b"\n"), 0))
    with suppress(orjson.JSONDecodeError):
        if found >= 0:
            return dict(orjson.loads(tail[tail.rfind(b"\n", 0, found) + 1 : tail.index(b"\n", found)]))
    return {}
