"""Schedules faults at chosen points inside a job's processes. `hooks/sitecustomize.py` fires them."""

import json
import os
import signal
import time
from pathlib import Path

import psutil

FREEZE_SECONDS = 4.0
"""Longer than every timeout by which a silent member is passed over or replaced."""


class Faults:
    def __init__(self, folder):
        self.folder = folder
        self.schedule = []
        self.thawed = set()
        folder.mkdir()
        self._save()

    @property
    def env(self):
        return {"PYTHONPATH": str(Path(__file__).with_name("hooks")), "FAULTS_FOLDER": str(self.folder)}

    def at(self, point, step, action, victim=None):
        """Once, at this point of this step or a later one. The hooks list the points and actions."""
        self.schedule.append({"point": point, "step": step, "action": action, "victim": victim})
        self._save()

    def hold(self, step):
        """Trainers wait before they compute this step or a later one. None lets them go."""
        self._write("hold", step)

    def fired(self):
        """The pids that each fault has struck, by its place in the schedule."""
        paths = (self.folder / f"fired-{number}" for number in range(len(self.schedule)))
        return {n: json.loads(p.read_text()) for n, p in enumerate(paths) if p.exists() and p.stat().st_size}

    def play(self, run):
        """Wait until every fault has fired, and every frozen process has been thawed again."""

        def tend():
            for number, pids in self.fired().items():
                age = time.time() - (self.folder / f"fired-{number}").stat().st_mtime
                if self.schedule[number]["action"] != "SIGSTOP" or number in self.thawed:
                    self.thawed.add(number)
                elif age > FREEZE_SECONDS:
                    assert psutil.Process(pids[0]).status() == psutil.STATUS_STOPPED
                    os.kill(pids[0], signal.SIGCONT)
                    self.thawed.add(number)
            return len(self.thawed) == len(self.schedule)

        run.until(tend, "every fault had fired")

    def computed(self):
        """(pid, step) for each training batch that was begun."""
        path = self.folder / "computed"
        return (
            [tuple(map(int, line.split())) for line in path.read_text().splitlines()] if path.exists() else []
        )

    def _save(self):
        self._write("schedule.json", self.schedule)

    def _write(self, name, value):
        """Running processes read it."""
        (draft := self.folder / "draft").write_text(json.dumps(value))
        draft.replace(self.folder / name)
