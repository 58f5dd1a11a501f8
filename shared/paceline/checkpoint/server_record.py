"""servers/: a record from each server that follows the run. It is only for show, and holds no secret."""

import re
import time
from contextlib import suppress

from paceline.base.errors import InputError
from paceline.checkpoint.folder_lease import LAPSE_SECONDS, FolderLease
from paceline.checkpoint.run_folder import PINS, RunFolder
from paceline.storage.folder import temporary_path_for

SERVERS = "servers"


class ServerRecord(FolderLease):
    IS_EXPENDABLE = True

    url: str
    step: int | None = None
    """None until it has a model."""

    def is_live(self) -> bool:
        """A server that can no longer write may have gone on to other steps."""
        return time.time() - self.renewed < LAPSE_SECONDS and super().is_live()

    def write(self, folder: RunFolder) -> None:
        """It writes nothing where the run has been deleted, and never makes the run folder anew."""
        if not folder.files.exists(PINS):
            return None
        if not (path := folder.files.local_path(self._file)):
            return folder.files.write(self._file, self.dump())
        draft = temporary_path_for(path)
        with suppress(FileNotFoundError):  # A launcher deletes all drafts when its job ends.
            path.parent.mkdir(exist_ok=True)
            try:
                draft.write_bytes(self.dump())
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)

    def remove(self, folder: RunFolder) -> None:
        folder.files.remove(self._file)

    @property
    def _file(self) -> str:
        """The address tells apart containers that have the same host name and pid."""
        name = re.sub(r"\W+", "-", f"{self.host} {self.pid} {self.url.removeprefix('http://')}")
        return f"{SERVERS}/{name}.json"


def server_records(folder: RunFolder) -> list[ServerRecord]:
    """With those that killed servers have left."""
    records = []
    for name in folder.files.names(SERVERS):
        with suppress(InputError):
            if name.endswith(".json") and (record := folder.read(ServerRecord, f"{SERVERS}/{name}")):
                records.append(record)
    return records
