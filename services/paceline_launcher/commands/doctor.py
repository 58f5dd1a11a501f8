"""`paceline doctor`. No check changes anything, and one that fails stops no other."""

import asyncio
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from paceline.base.errors import InputError, PacelineError
from paceline.base.log_suppression import suppress_warnings
from paceline.base.terminal import echo
from paceline.bus.access import Access
from paceline.checkpoint.launch_record import live_launch
from paceline.checkpoint.run_folder import RunFolder
from paceline.config.launch import LaunchConfig
from paceline.config.load import load_any_job, load_launch
from paceline.config.train import Device
from paceline.launch.backends.selection import check_backend_name, scheduler_for
from paceline.launch.redis_binary import check_server
from paceline.service.discovery import find_access
from paceline_launcher.doctor import machine, network
from paceline_launcher.doctor.result import CheckResult


def doctor(job: Path | None = None, /, *, on: str = "local", job_id: str | None = None) -> int:
    """
    Args:
        job: A job file, for its device and its launch settings, and for its shards if it is running here.
        on: The back end: local, docker, kubernetes, slurm or dlc.
        job_id: With PACELINE_REDIS_URL, the job whose shards this machine should reach.
    """
    has_failed = False
    for subject, result in _run_checks(job, on, job_id):
        text = result.text.replace("\n", "\n" + " " * 24)
        echo(f"{result.status:<9}{subject:<15}{text}", flush=True)
        has_failed |= result.status == "failed"
    return InputError.exit_status if has_failed else 0


def _run_checks(job: Path | None, on: str, job_id: str | None) -> Iterator[tuple[str, CheckResult]]:
    settings = load_launch(job) if job else None
    check_backend_name(on)
    device: Device = load_any_job(job).train.device if job and on == "local" else "auto"
    is_running = settings and on == "local" and live_launch(RunFolder(settings.out))
    has_redis = is_running or job_id or os.environ.get("PACELINE_REDIS_URL")

    def access() -> Access | None:
        return find_access(job_id, job) if has_redis else None

    def check_backend() -> CheckResult:
        config = settings.launch if settings else LaunchConfig()
        (check_server if on == "local" else scheduler_for(on, config).check)()
        return CheckResult("ok", f"{on} can take jobs")

    yield "Redis", _attempt(lambda: asyncio.run(network.check_redis(access(), is_local=on == "local")))
    yield "connections", _attempt(lambda: asyncio.run(network.check_connections()))
    if has_redis:
        yield "shards", _attempt(lambda: asyncio.run(network.check_shards(find_access(job_id, job))))
    yield "shared memory", _attempt(machine.check_shared_memory)
    yield "GPU", _attempt(lambda: machine.check_gpu(device))
    yield "back end", _attempt(check_backend)


def _attempt(check: Callable[[], CheckResult]) -> CheckResult:
    try:
        with suppress_warnings("paceline"):
            return check()
    except PacelineError as error:
        return CheckResult("failed", str(error))
