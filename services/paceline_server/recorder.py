"""Keeps this server's record in the run folder, on a thread for which no request waits."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from paceline.base.errors import PacelineError
from paceline.checkpoint.folder_lease import RENEW_SECONDS
from paceline.checkpoint.run_folder import RunFolder
from paceline.checkpoint.server_record import ServerRecord, server_records

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1.0
_REMOVAL_SECONDS = 2.0


@contextmanager
def recording(folder: RunFolder, url: str, step: Callable[[], int | None]) -> Iterator[None]:
    leaving = threading.Event()
    thread = threading.Thread(target=_keep, args=(folder, url, step, leaving), name="record", daemon=True)
    thread.start()
    try:
        yield
    finally:
        leaving.set()
        thread.join(_REMOVAL_SECONDS)


def _keep(folder: RunFolder, url: str, step: Callable[[], int | None], leaving: threading.Event) -> None:
    path = folder.files.local_path("")
    record = ServerRecord.of_this_process(url=url, folder=str(path) if path else None)
    with suppress(OSError, PacelineError):
        for other in server_records(folder):
            if not other.is_live():
                other.remove(folder)
    tried_at, has_warned = -math.inf, False
    while not leaving.is_set():
        if step() != record.step or time.monotonic() - tried_at >= RENEW_SECONDS:
            record, tried_at = record.model_copy(update={"step": step()}).renew(), time.monotonic()
            try:
                record.write(folder)
            except (OSError, PacelineError) as error:
                if not has_warned:
                    log.warning("the dashboard cannot show this server, which serves all the same: %s", error)
                has_warned = True
        leaving.wait(_LOOK_SECONDS)
    with suppress(OSError, PacelineError):
        record.remove(folder)
