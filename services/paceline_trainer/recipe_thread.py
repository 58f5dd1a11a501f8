"""A replica, with the one thread on which the user's code runs."""

import traceback
from collections.abc import Callable
from typing import Any, Self, TypeVar

from paceline.base.errors import JobError, PacelineError, PeerFault
from paceline.base.worker_thread import WorkerThread
from paceline.config.job import TrainerJob
from paceline.model.device_faults import is_device_fault
from paceline.model.replica import Replica

T = TypeVar("T")


class RecipeRaised(JobError):
    """Its text is the traceback."""


class DeviceFault(Exception):
    """It ends this process as a crash does, and another trainer takes the batch."""


class RecipeThread:
    replica: Replica

    def __init__(self) -> None:
        self._thread = WorkerThread("recipe")

    @classmethod
    async def build(cls, job: TrainerJob, on_disk: bool = False) -> Self:
        thread = cls()
        thread.replica = await thread.run(Replica, job, on_disk)
        return thread

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Whatever the user's code raises arrives as a PacelineError, or as a DeviceFault."""

        def guarded() -> T:
            try:
                return function(*arguments)
            except (PacelineError, PeerFault):
                raise
            except BaseException as error:
                if is_device_fault(error):
                    raise DeviceFault(f"{type(error).__name__}: {error}") from error
                raise RecipeRaised(
                    f"the recipe raised an exception:\n{traceback.format_exc().rstrip()}"
                ) from None

        return await self._thread.run(guarded)
