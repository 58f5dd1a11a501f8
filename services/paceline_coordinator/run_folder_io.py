"""The run folder, off the event loop."""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from paceline.base.errors import JobError
from paceline.base.worker_thread import WorkerThread
from paceline.checkpoint.run_folder import RunFolder

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class FolderThread:
    """Its work is done in order, so an abandoned write cannot overtake a later read."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self._thread = folder, WorkerThread("run-folder")

    async def run(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        try:
            return await self._thread.run(function, *arguments)
        except OSError as error:
            raise JobError(f"cannot use the run folder {self.folder.location}: {error}") from None
