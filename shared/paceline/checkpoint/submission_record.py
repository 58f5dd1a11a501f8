"""The run folder's record of a job that a scheduler has. It holds no secret."""

import time

from pydantic import Field

from paceline.checkpoint.folder_lease import FolderLease
from paceline.checkpoint.launch_record import Launch, newest_launch
from paceline.checkpoint.run_folder import SUBMISSIONS, Claims, RunFolder
from paceline.config.launch import LaunchConfig, On
from paceline.wire.messages.members import Ending


class Submission(FolderLease):
    """Its holder is the process that submits it."""

    number: int
    on: On
    name: str
    """Also the job's id on its Redis."""
    config: LaunchConfig
    files: str
    """A folder on this machine for what the scheduler writes, and for errors."""
    replicas: dict[str, int] = Field(default_factory=dict)
    paths: dict[str, dict[str, bool]] = Field(default_factory=dict)
    """For each service, the paths that it uses, and whether it writes there."""
    launches_before: int = 0

    is_submitting: bool = True
    id: str | None = None
    url: str | None = None
    is_stopping: bool = False
    ending: Ending | None = None
    """Written once, and never changed."""
    reason: str = ""
    exit_status: int = 0
    is_released: bool = False

    def launch(self, folder: RunFolder) -> Launch | None:
        """Its head's record, if that has started and writes to this same folder."""
        launch = newest_launch(folder)
        return launch if launch and launch.job_id == self.name else None

    def claim(self, folder: RunFolder) -> bool:
        return _claims(folder).claim(self.number, self)

    def reread(self, folder: RunFolder) -> "Submission":
        """Other shells may have written since this one read."""
        return folder.read(Submission, _claims(folder).file(self.number)) or self

    def update(self, folder: RunFolder, **fields: object) -> "Submission":
        latest = self.reread(folder)
        if latest.ending:
            fields = {key: value for key, value in fields.items() if key in ("id", "is_released")}
        updated = latest.model_copy(update=fields).renew()
        folder.files.write(_claims(folder).file(self.number), updated.dump())
        return updated


def newest_number(folder: RunFolder) -> int:
    return _claims(folder).newest()


def current_submission(folder: RunFolder) -> Submission | None:
    """The newest, unless the run has since been launched in another way."""
    if not (number := newest_number(folder)):
        return None
    if folder.files.read(name := _claims(folder).file(number)) == b"":
        time.sleep(1)  # It has been claimed this very moment, and not yet written.
    found = folder.read(Submission, name)
    if found and (folder.launches.newest() <= found.launches_before or found.launch(folder)):
        return found
    return None


def _claims(folder: RunFolder) -> Claims:
    return Claims(folder.files, SUBMISSIONS)
