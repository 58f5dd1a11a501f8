"""The folder that a Compose project's containers share, apart from the run folder.

job.toml     the job, checked and resolved     busy    locked by every service that runs
ending.json  how this launch of it ended       *.exits how often one container's service has died
*.place      locked by the container that has this number among its service's
"""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from cyclopts import Parameter

from paceline.checkpoint.run_folder import JOB, RunFolder, Summary
from paceline.config.load import load_out
from paceline.storage.folder import open_folder

POLL_SECONDS = 0.25
_ENDING, _BUSY = "ending.json", "busy"


@Parameter(env_var="PACELINE_STATE", accepts_keys=False)
class ComposeState:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.job_file = path / JOB
        self.files = open_folder(str(path))

    def run_folder(self) -> RunFolder:
        return RunFolder(load_out(self.job_file))

    def clear(self) -> None:
        for name in set(self.files.names("")) - {_BUSY}:
            self.files.remove(name)

    def ending(self) -> Summary | None:
        raw = self.files.read(_ENDING)
        return Summary.load(raw, self.files.url(_ENDING)) if raw else None

    def end(self, summary: Summary) -> None:
        """The first cause stands."""
        self.files.create(_ENDING, summary.dump())

    @contextmanager
    def busy(self) -> Iterator[None]:
        with (self.path / _BUSY).open("a") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            yield

    @contextmanager
    def place_among(self, service: str) -> Iterator[int]:
        """The lowest number that no other container of the service holds."""
        for number in count():
            with (self.path / f"{service}-{number}.place").open("a") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                yield number
                return

    def is_idle(self) -> bool:
        with (self.path / _BUSY).open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            return True
