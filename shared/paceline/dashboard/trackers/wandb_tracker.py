"""Weights & Biases. Online, the server knows how far it has got.

Offline there is no resuming, and a kill may cut a file short. So each start writes the whole run anew.
"""

import os
import shutil
from pathlib import Path

from paceline.base.values import Json
from paceline.checkpoint.launch_record import State
from paceline.dashboard.trackers.base import TrackedRun


class WandbTracker:
    def __init__(self, project: str, run: TrackedRun) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        folder = Path(os.environ.get("WANDB_DIR") or run.folder or Path.cwd())
        for earlier in folder.glob(f"wandb/offline-run-*-{run.id}"):
            shutil.rmtree(earlier)
        quiet = wandb.Settings(
            silent=True, console="off", disable_git=True, x_disable_stats=True, x_disable_meta=True
        )
        self._run = wandb.init(
            project=project,
            id=run.id,
            name=run.name,
            config=run.settings,
            dir=folder,
            resume="allow",
            reinit="create_new",
            settings=quiet,
        )
        self.last_step = self._run.step - 1 if self._run.resumed else 0

    def send(self, lines: list[Json]) -> None:
        for line in lines:
            figures = {name: value for name, value in line.items() if value is not None and name != "step"}
            self._run.log(figures, step=line["step"], commit=True)

    def close(self, state: State) -> None:
        self._run.finish(exit_code=int(state == "failed"))
