"""The faults that need nothing but a process."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psutil

from tests.system.harness import is_running

VICTIMS = ["loader", "tokenizer", "trainer", "trainer", "params", "coordinator", "coordinator", "redis"]
OUTAGE_SECONDS = [0.3, 1.0, 2.0, 4.0, 6.0]


class Fault(NamedTuple):
    kind: str
    detail: str
    mend: Callable[[], None] | None = None
    seconds: float = 0.0


def signal_one(rng, action, processes_of, victims=VICTIMS):
    """Kill, terminate or freeze a process of a random service. None if there was none to strike."""
    service, seconds = rng.choice(victims), rng.choice(OUTAGE_SECONDS)
    if (action, service) == ("terminate", "redis"):
        action = "kill"  # A private Redis ignores SIGTERM.
    if not (processes := list(filter(is_running, processes_of(service)))):
        return None
    process = rng.choice(processes)

    def thaw():
        with suppress(psutil.NoSuchProcess):
            process.resume()

    with suppress(psutil.NoSuchProcess):
        if action != "freeze":
            getattr(process, action)()
            return Fault(action, service)
        if process.status() != psutil.STATUS_STOPPED:
            process.suspend()
            return Fault(action, f"{service} for {seconds} s", thaw, seconds)
    return None
