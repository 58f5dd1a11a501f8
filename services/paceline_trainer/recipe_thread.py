"""A replica, with the one thread on which the user's code runs."""

import asyncio
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from paceline.base.errors import JobError, PacelineError, PeerFault
from paceline.config.job import TrainerJob
from paceline.model.device_faults import is_device_fault
from paceline_trainer.replica import Replica

T = TypeVar("T")


class RecipeRaised(JobError):
    """Its text is the traceback."""


class DeviceFault(Exception):
    """It ends this process as a crash does, and another trainer takes the batch."""


class RecipeThread:
    replica: Replica

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "recipe")

    @classmethod
    async def build(cls, job: TrainerJob) -> Self:
        host = cls()
        host.replica = await host.run(Replica, job)
        return host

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

        return await asyncio.get_running_loop().run_in_executor(self._thread, guarded)
