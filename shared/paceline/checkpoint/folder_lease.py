"""A process's lease on a run folder, which a dead process cannot keep.

On that process's own machine, the system says whether it is alive. From other machines, the lease lasts for
as long as its record is being renewed.
"""

import os
import socket
import time
from typing import Any, Self

import psutil

from paceline.checkpoint.json_file import Document

RENEW_SECONDS = 5.0
LAPSE_SECONDS = 30.0


class FolderLease(Document):
    host: str
    pid: int
    started: float
    """When the process was created, since a pid alone may have been reused."""
    renewed: float
    folder: str | None = None
    """The run folder that it holds. A copy of that folder has the record, and not the lease."""

    @classmethod
    def of_this_process(cls, **fields: Any) -> Self:
        started = psutil.Process().create_time()
        return cls(host=socket.gethostname(), pid=os.getpid(), started=started, renewed=time.time(), **fields)

    def renew(self) -> Self:
        """`started` is read anew, since it moves when the machine's clock is set."""
        is_own = (self.host, self.pid) == (socket.gethostname(), os.getpid())
        started = psutil.Process().create_time() if is_own else self.started
        return self.model_copy(update={"started": started, "renewed": time.time()})

    def is_live(self) -> bool:
        if self.host != socket.gethostname():
            return time.time() - self.renewed < LAPSE_SECONDS
        try:
            process = psutil.Process(self.pid)
            return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - self.started) < 5
        except psutil.NoSuchProcess:
            return False
