"""TensorBoard's event files, in RUN/tensorboard. An object store cannot append, and gets a file a minute."""

import asyncio
import io
import time
from contextlib import suppress
from importlib.util import find_spec

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.checkpoint.run_folder import TENSORBOARD
from paceline.storage.folder import Folder

_REMOTE_SECONDS = 60.0
_UNPLOTTED = ("step", "seconds")


def check_installed() -> None:
    if not find_spec("tensorboard"):
        raise InputError('watch.tensorboard needs the `tensorboard` extra: pip install ".[tensorboard]"')


class TensorBoardWriter:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._name = _new_name()
        self._lines: list[tuple[Json, float]] = []
        self._last_step: int | None = None
        self._flushed = time.monotonic()

    def add(self, line: Json, ended: float) -> None:
        self._lines.append((line, ended))

    async def flush(self, is_last: bool) -> None:
        is_remote = self._folder.local_path(self._name) is None
        if self._lines and (is_last or not is_remote or time.monotonic() - self._flushed > _REMOTE_SECONDS):
            lines, self._lines, self._flushed = self._lines, [], time.monotonic()
            with suppress(OSError):
                await asyncio.to_thread(self._write, lines)

    def _write(self, lines: list[tuple[Json, float]]) -> None:
        if path := self._folder.local_path(self._name):
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                file.write(self._encode(lines, is_first=not file.tell()))
        else:
            self._folder.write(_new_name(), self._encode(lines, is_first=True))

    def _encode(self, lines: list[tuple[Json, float]], is_first: bool) -> bytes:
        from tensorboard.compat.proto import event_pb2, summary_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        events = [event_pb2.Event(wall_time=lines[0][1], file_version="brain.Event:2")] if is_first else []
        for line, ended in lines:
            when = {"wall_time": ended, "step": line["step"]}
            if (
                self._last_step is None or line["step"] <= self._last_step
            ):  # Readers drop what was rolled back.
                events.append(event_pb2.Event(**when, session_log={"status": "START"}))
            self._last_step = line["step"]
            values = [
                {"tag": _tag(name), "simple_value": value}
                for name, value in line.items()
                if value is not None and name not in _UNPLOTTED
            ]
            events.append(event_pb2.Event(**when, summary=summary_pb2.Summary(value=values)))
        writer = RecordWriter(buffer := io.BytesIO())
        for event in events:
            writer.write(event.SerializeToString())
        return buffer.getvalue()


def _new_name() -> str:
    return f"{TENSORBOARD}/events.out.tfevents.{time.time():.6f}.paceline"


def _tag(name: str) -> str:
    return name.replace("_", "/", 1) if name.startswith(("validation_", "test_")) else f"train/{name}"
