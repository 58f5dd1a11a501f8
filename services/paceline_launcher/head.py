"""A job's head: the launcher that holds the run folder, and runs Redis and the coordinator.

On one machine it runs everything else too. With an `Opening`, other machines join it.
"""

import os
import secrets
from contextlib import suppress
from dataclasses import dataclass, field

import uvloop

from paceline.base.address import Address
from paceline.base.tasks import first
from paceline.bus.access import Access
from paceline.checkpoint.launch_record import ACCESS_FILE
from paceline.checkpoint.run_folder import RunFolder, Summary
from paceline.config.job import Job
from paceline.launch.child_processes import ChildProcesses
from paceline.launch.job_bundle import Bundle
from paceline.launch.join_info import REDIS_URL, SECRET, JoinInfo, redis_password
from paceline.launch.redis_server import PrivateRedis
from paceline.launch.service_commands import LAUNCHER
from paceline.launch.submit import blaming_out
from paceline.service.http import bind, url_of
from paceline.service.logs import log_format_in, start_logging
from paceline_launcher.display import Display, outlast_the_reader
from paceline_launcher.joined_nodes import Crew
from paceline_launcher.launch_recorder import LaunchRecorder
from paceline_launcher.log_tail import OWN_LOG, Tails
from paceline_launcher.processes import Children, Setup
from paceline_launcher.restart_policy import Slots, listed, spares_warning
from paceline_launcher.supervisor import Supervisor


@dataclass(frozen=True)
class Opening:
    invite: JoinInfo
    listen: str
    """The host on which Redis and the shards listen."""
    bundle: Bundle
    secret: str = field(repr=False)
    welcome: str | None = None
    """How to join. None where a scheduler has placed this node and the others, and collects its output."""
    elsewhere: dict[str, int] = field(default_factory=dict)
    """How many of the job's replicas the others run."""
    http: str | None = None


def lead(job: Job, folder: RunFolder, opening: Opening | None = None) -> tuple[Summary, int | None]:
    """Returns how the job ended, and the signal that stopped it."""
    outlast_the_reader()
    with ChildProcesses() as family:
        # It may install a server, and in the loop Ctrl-C would not interrupt that.
        redis, access = _open_redis(family, opening)
        return uvloop.run(_lead(job, folder, opening, family, redis, access))


async def _lead(
    job: Job,
    folder: RunFolder,
    opening: Opening | None,
    family: ChildProcesses,
    redis: PrivateRedis | None,
    access: Access,
) -> tuple[Summary, int | None]:
    is_scheduled = bool(opening and not opening.welcome)
    log_format = log_format_in({**os.environ, **job.launch.env})
    advertise = opening.invite.head.host if opening else None
    dashboard = bind(Address.parse((opening and opening.http) or job.watch.dashboard), "watch.dashboard")
    url = url_of(dashboard, advertise if is_scheduled else None)
    with blaming_out(job.out):
        record = LaunchRecorder(folder, access.job_id, family.folder, job.train.batches_per_step)
    record.renew(dashboard=url, grace_seconds=job.launch.grace_seconds)
    start_logging(LAUNCHER, LAUNCHER, record.logs / OWN_LOG, log_format)
    if record.previous and not redis:
        async with Access(access.redis_url, record.previous.job_id).bus() as leftovers:
            await leftovers.sweep()

    slots = Slots({"redis": 1 if redis else 0, **job.replica_counts()}, opening.elsewhere if opening else {})
    sockets = {"coordinator": dashboard.fileno()}
    setup = Setup(access, record.logs, sockets, redis, opening.listen if opening else None, advertise)
    children = Children(family, setup, job, opening.bundle if opening and is_scheduled else None)
    with dashboard, Display(job.train) as display:

        def announce(replicas: dict[str, int]) -> None:
            counts = {service: count for service, count in slots.replicas.items() if service != "redis"}
            children.set_replicas(counts)
            display.say(f"running {listed(counts)} for {folder.location}")
            if warning := spares_warning(replicas.get("trainer", 0), job.train):
                display.say(warning)

        announce(slots.replicas)
        display.show_dashboard(url, "" if is_scheduled else access.secret or "")
        if opening and opening.welcome:
            display.say(opening.welcome)
        async with access.bus() as bus:
            crew = Crew(bus, opening.bundle, opening.secret) if opening else None
            supervisor = Supervisor(bus, folder, slots, children, record, display, announce, crew)
            summary = await first(supervisor.run(), *([Tails(record.logs).echo()] if is_scheduled else []))
    summary = summary.model_copy(update={"restarts": supervisor.restarts})
    family.kill_all()
    with suppress(OSError):  # On a full disk, the job's own error is the one to show.
        folder.files.remove_drafts()
        folder.write_summary(summary)
    record.renew(state=summary.state, step=summary.steps, loss=summary.loss, members=[])
    return summary, supervisor.signal


def _open_redis(family: ChildProcesses, opening: Opening | None) -> tuple[PrivateRedis | None, Access]:
    url, redis = os.environ.get(REDIS_URL), None
    if opening:
        job_id, secret = opening.invite.job_id, opening.secret
    else:
        job_id, secret = f"run-{secrets.token_hex(6)}", os.environ.get(SECRET) or secrets.token_hex(32)
    if opening and not url:
        fix = "--listen" if opening.welcome else "the port, by running the job again"
        with bind(Address(opening.listen, opening.invite.head.port), fix) as trial:
            listen = Address(*trial.getsockname()[:2])
        redis = PrivateRedis(family.folder, listen, redis_password(secret))
    elif not url:
        redis = PrivateRedis(family.folder)
    access = Access(redis.url if redis else str(url), job_id, secret)
    access.write(family.folder / ACCESS_FILE)
    return redis, access
