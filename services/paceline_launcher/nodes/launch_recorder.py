"""Writes a launch's lease, status and logs to its run folder."""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from paceline.base.errors import JobError
from paceline.base.terminal import echo
from paceline.checkpoint.folder_lease import LAPSE_SECONDS, RENEW_SECONDS
from paceline.checkpoint.launch_record import Launch, live_launch, newest_launch
from paceline.checkpoint.run_folder import LOGS, RunFolder
from paceline.checkpoint.start_refusals import already_running


def wait_for_lease(folder: RunFolder) -> None:
    """The lease of a process that was lost with its machine or its container takes a while to lapse."""
    deadline = time.monotonic() + 2 * LAPSE_SECONDS
    while holder := live_launch(folder) or folder.live_generation():
        if time.monotonic() > deadline:
            raise already_running(folder, holder)
        echo(f"waiting for the lease of {holder.host} on {folder.location} to lapse", flush=True)
        time.sleep(2)


class LaunchRecorder:
    def __init__(self, folder: RunFolder, job_id: str, private_folder: Path, batches_per_step: int) -> None:
        """Take the lease on a run folder."""
        folder.check_can_go_on()
        self.folder = folder
        self._number = folder.launches.newest() + 1
        self.previous = newest_launch(folder)
        self.launch = Launch.of_this_process(
            folder=folder.location,
            job_id=job_id,
            private_folder=str(private_folder),
            batches_per_step=batches_per_step,
        )
        if (self.previous and self.previous.is_live()) or not folder.launches.claim(
            self._number, self.launch
        ):
            raise already_running(folder, newest_launch(folder))
        folder.reopen()
        if not folder.checkpoints.committed():
            folder.unpin()
        self._is_remote = folder.files.local_path(LOGS) is None
        self.logs = folder.files.local_path(LOGS) or private_folder / LOGS
        self.logs.mkdir(exist_ok=True)
        self._uploaded: dict[str, int] = {}
        if self._is_remote:
            for name in folder.files.names(LOGS):
                self._uploaded[name] = (self.logs / name).write_bytes(
                    folder.files.read(f"{LOGS}/{name}") or b""
                )

    def is_outdated_by(self, fields: Mapping[str, object]) -> bool:
        """A write to an object store is costly, so there a minor change waits until the lease is renewed."""
        changed = {name for name, value in fields.items() if getattr(self.launch, name) != value}
        is_urgent = bool(changed & {"state", "replicas"} if self._is_remote else changed)
        return is_urgent or not 0 <= time.time() - self.launch.renewed < RENEW_SECONDS

    def renew(self, **fields: object) -> None:
        """A write that fails is made up for by the next, so it ends nothing."""
        self.launch = self.launch.model_copy(update=fields).renew()
        with suppress(OSError):
            if self.folder.launches.newest() > self._number:
                raise Superseded(f"another launch has taken over {self.folder.location}")
            self._upload_logs()
            self.folder.files.write(
                self.folder.launches.file(self._number), self.launch.dump(), durable=False
            )

    def _upload_logs(self) -> None:
        for path in self.logs.iterdir() if self._is_remote else ():
            if self._uploaded.get(path.name) != path.stat().st_size:
                data = path.read_bytes()
                self.folder.files.write(f"{LOGS}/{path.name}", data)
                self._uploaded[path.name] = len(data)


class Superseded(JobError):
    """This launcher lost its lease, and may no longer write to the run folder."""
