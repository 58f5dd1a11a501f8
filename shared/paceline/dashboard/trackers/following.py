"""Follows metrics.jsonl, and sends each tracker the steps that it lacks. No step ever waits for that.

The file is the only record, so any process can go on from where another has got, at any time.
"""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec

import orjson

from paceline.base.digest import digest
from paceline.base.errors import InputError
from paceline.base.events import warn
from paceline.base.url_secrets import redact
from paceline.base.values import Json
from paceline.checkpoint.json_file import Document
from paceline.checkpoint.launch_record import State
from paceline.checkpoint.run_folder import METRICS, RunFolder
from paceline.config.resolve import result_settings
from paceline.config.watch_section import WatchConfig
from paceline.dashboard.trackers.base import TrackedRun, Tracker
from paceline.dashboard.trackers.mlflow_tracker import MlflowTracker
from paceline.dashboard.trackers.wandb_tracker import WandbTracker

_TRACKERS: dict[str, type[Tracker]] = {"wandb": WandbTracker, "mlflow": MlflowTracker}
_IDENTITY = "trackers.json"
_BLOCK_BYTES = 1 << 20
_POLL_SECONDS, _RETRY_SECONDS = 1.0, 10.0


class TrackerIdentity(Document):
    id: str


def wanted_trackers(watch: WatchConfig) -> dict[str, str]:
    """Their projects, by their names."""
    wanted = {name: project for name in _TRACKERS if (project := getattr(watch, name))}
    for name in (each for each in wanted if not find_spec(each)):
        raise InputError(f'watch.{name} needs the `{name}` extra: pip install ".[{name}]"')
    return wanted


class TrackerFeed:
    def __init__(self, folder: RunFolder, name: str, project: str) -> None:
        self.name, self._folder, self._project = name, folder, project
        self._tracker: Tracker | None = None

    def catch_up(self, state: State) -> None:
        """Send what is new, and any end. It raises whatever the tracker's client does."""
        try:
            if self._tracker is None:
                if not (self._folder.files.read(METRICS, 0, 1) and (run := self._describe())):
                    return
                self._tracker = _TRACKERS[self.name](self._project, run)
                self._sent, self._offset, self._last_line = self._tracker.last_step, 0, b""
            for block in self._new_blocks():
                if lines := [line for line in block if line["step"] > self._sent]:
                    self._tracker.send(lines)
                    self._sent = lines[-1]["step"]
            if state != "running":
                self._tracker.close(state)
        except Exception:
            broken, self._tracker = self._tracker, None
            if broken:
                with suppress(Exception):
                    broken.close("running")
            raise

    def _describe(self) -> TrackedRun | None:
        """A run that starts over with other settings is another run."""
        folder = self._folder
        if not (job := folder.read_any_job()):
            return None
        while not (identity := folder.read(TrackerIdentity, _IDENTITY)):  # Another tracker may come first.
            if not folder.files.create(_IDENTITY, TrackerIdentity(id=secrets.token_hex(8)).dump()):
                time.sleep(1)
                if folder.files.read(_IDENTITY) == b"":  # Its writer was killed.
                    folder.files.remove(_IDENTITY)
        settings = orjson.loads(redact(orjson.dumps(result_settings(job)).decode()))
        portable = {key: each for key, each in settings.items() if "/" not in str(each)}
        return TrackedRun(
            digest(identity.id, portable)[:16],
            folder.location.rpartition("/")[2],
            settings,
            folder.files.local_path(""),
        )

    def _new_blocks(self) -> Iterator[list[Json]]:
        """The last line is read again, to notice a rollback."""
        while True:
            data = (
                self._folder.files.read(
                    METRICS, self._offset - len(self._last_line), self._offset + _BLOCK_BYTES
                )
                or b""
            )
            if not data.startswith(self._last_line):
                self._offset, self._last_line = 0, b""
                continue
            if not (lines := data[len(self._last_line) : data.rfind(b"\n") + 1].splitlines(keepends=True)):
                return
            yield list(map(orjson.loads, lines))
            self._offset, self._last_line = self._offset + sum(map(len, lines)), lines[-1]


class BackgroundTrackers:
    """Each has a thread, which never keeps its process from ending."""

    def __init__(self, folder: RunFolder, watch: WatchConfig) -> None:
        self._folder, self._ended = folder, threading.Event()
        self._state: State | None = None
        feeds = [TrackerFeed(folder, *each) for each in wanted_trackers(watch).items()]
        self._behind = {feed.name for feed in feeds}
        self._threads = [threading.Thread(target=self._follow, args=(feed,), daemon=True) for feed in feeds]
        for thread in self._threads:
            thread.start()

    def finish(self, state: State, seconds: float) -> None:
        """Send the rest, and wait for that at most so long."""
        self._state, deadline = state, time.monotonic() + seconds
        self._ended.set()
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        for name in sorted(self._behind):
            warn(f"{name} lacks the last steps; `paceline track {self._folder.location}` sends them")

    def abandon(self) -> None:
        """Another process goes on."""
        self._ended.set()

    def _follow(self, feed: TrackerFeed) -> None:
        pause, is_down = _POLL_SECONDS, False
        while not (has_ended := self._ended.wait(pause)) or self._state:
            try:
                feed.catch_up(self._state if has_ended and self._state else "running")
                pause, is_down = _POLL_SECONDS, False
                self._behind -= {feed.name} if has_ended else set()
            except Exception as error:
                if not is_down:
                    warn(f"{feed.name} is out of reach, and training goes on: {error!s:.300}")
                pause, is_down = _RETRY_SECONDS, True
            if has_ended:
                return
