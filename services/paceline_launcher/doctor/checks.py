"""The checks of `paceline doctor`. None changes anything, and one that fails stops no other."""

import asyncio
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from paceline.base.errors import PacelineError
from paceline.base.log_suppression import suppress_warnings
from paceline.bus.access import Access
from paceline.checkpoint.launch_record import live_launch
from paceline.checkpoint.run_folder import RunFolder
from paceline.config.load import load_job, load_launch
from paceline.config.train import Device
from paceline.launch.backends.selection import backend_for
from paceline.service.discovery import find_access
from paceline_launcher.doctor import machine, network
from paceline_launcher.doctor.finding import Finding


def examine(job: Path | None, on: str, job_id: str | None) -> Iterator[tuple[str, Finding]]:
    settings = load_launch(job) if job else None
    backend = backend_for(on, settings.launch if settings else None)
    device: Device = load_job(job).train.device if job and on == "local" else "auto"
    is_running = settings and on == "local" and live_launch(RunFolder(settings.out))
    has_redis = is_running or job_id or os.environ.get("PACELINE_REDIS_URL")

    def access() -> Access | None:
        return find_access(job_id, job) if has_redis else None

    def check_backend() -> Finding:
        backend.check()
        return Finding("ok", f"{on} can take jobs")

    yield "Redis", _attempt(lambda: asyncio.run(network.check_redis(access(), is_local=on == "local")))
    yield "connections", _attempt(lambda: asyncio.run(network.check_connections()))
    if has_redis:
        yield "shards", _attempt(lambda: asyncio.run(network.check_shards(find_access(job_id, job))))
    yield "shared memory", _attempt(machine.check_shared_memory)
    yield "GPU", _attempt(lambda: machine.check_gpu(device))
    yield "back end", _attempt(check_backend)


def _attempt(check: Callable[[], Finding]) -> Finding:
    try:
        with suppress_warnings("paceline"):
            return check()
    except PacelineError as error:
        return Finding("failed", str(error))
