"""Sets up a job's head, which holds the run folder, and runs Redis and the coordinator.

On one machine it runs everything else too. With `JoinSettings`, other machines join it.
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
from paceline.config.job import AnyJob
from paceline.launch.backends.calls import as_input_error
from paceline.launch.nodes.job_bundle import JobBundle
from paceline.launch.nodes.join_info import REDIS_URL, SECRET, JoinInfo, redis_password
from paceline.launch.redis_server import PrivateRedis
from paceline.launch.service_commands import LAUNCHER
from paceline.launch.supervision.child_processes import ChildProcesses
from paceline.launch.supervision.restart_policy import RestartPolicy
from paceline.launch.supervision.supervisor import Supervisor
from paceline.service.http import bind, url_of
from paceline.service.logs import log_format_in, start_logging
from paceline_launcher.display import Display, ignore_output_errors
from paceline_launcher.nodes.dashboard_port import bind_dashboard, show_the_end
from paceline_launcher.nodes.head import HeadNode
from paceline_launcher.nodes.joined_nodes import JoinedNodes
from paceline_launcher.nodes.launch_recorder import LaunchRecorder
from paceline_launcher.nodes.log_tail import OWN_LOG, LogTailer
from paceline_launcher.nodes.service_starter import ServiceSettings, ServiceStarter


@dataclass(frozen=True)
class JoinSettings:
    info: JoinInfo
    listen: str
    """The host on which Redis and the shards listen."""
    bundle: JobBundle
    secret: str = field(repr=False)
    instructions: str | None = None
    """How to join. None where a scheduler has placed this node and the others, and collects its output."""
    elsewhere: dict[str, int] = field(default_factory=dict)
    """How many of the job's replicas the other nodes run."""
    http: str | None = None


def run_head(job: AnyJob, folder: RunFolder, join: JoinSettings | None = None) -> tuple[Summary, int | None]:
    """Returns how the job ended, and the signal that stopped it."""
    ignore_output_errors()
    with ChildProcesses() as group:
        # It may install a server, and in the loop Ctrl-C would not interrupt that.
        redis, access = _choose_redis(group, join)
        return uvloop.run(_run_head(job, folder, join, group, redis, access))


async def _run_head(
    job: AnyJob,
    folder: RunFolder,
    join: JoinSettings | None,
    group: ChildProcesses,
    redis: PrivateRedis | None,
    access: Access,
) -> tuple[Summary, int | None]:
    is_scheduled = bool(join and not join.instructions)
    log_format = log_format_in({**os.environ, **job.launch.env})
    listen, advertise = (join.listen, join.info.head.host) if join else (None, None)
    dashboard = bind_dashboard(Address.parse((join and join.http) or job.watch.dashboard), folder)
    url = url_of(dashboard, advertise if is_scheduled else None)
    with as_input_error(job.out):
        recorder = LaunchRecorder(folder, access.job_id, group.folder, job.train.batches_per_step)
    recorder.renew(dashboard=url, grace_seconds=job.launch.grace_seconds)
    start_logging(LAUNCHER, LAUNCHER, recorder.logs / OWN_LOG, log_format)
    if recorder.previous and not redis:
        async with Access(access.redis_url, recorder.previous.job_id).bus() as leftovers:
            await leftovers.sweep()

    replicas = {"redis": 1 if redis else 0, **job.replica_counts()}
    policy = RestartPolicy(replicas, join.elsewhere if join else None)
    sockets = {"coordinator": dashboard.fileno()}
    settings = ServiceSettings(access, recorder.logs, sockets, redis, listen, advertise)
    starter = ServiceStarter(group, settings, job, join.bundle if join and is_scheduled else None)
    with Display(job.train) as display:
        async with access.bus() as bus:
            supervisor = Supervisor(policy, starter.start, display.say, group)
            joined = JoinedNodes(bus, join.bundle, join.secret) if join else None
            head = HeadNode(bus, supervisor, starter, recorder, display, joined)
            head.announce_replicas(policy.replicas)
            display.show_dashboard(url, "" if is_scheduled else access.secret or "")
            if join and join.instructions:
                display.say(join.instructions)
            summary = await first(head.run(), *([LogTailer(recorder.logs).echo()] if is_scheduled else []))
    group.kill_all()
    with suppress(OSError):  # On a full disk, the job's own error is the one to show.
        folder.files.remove_temporary_files()
        folder.write_summary(summary)
    recorder.renew(state=summary.state, step=summary.steps, loss=summary.loss, members=[])
    with dashboard:
        await show_the_end(dashboard, folder, access.secret)
    return summary, head.signal


def _choose_redis(group: ChildProcesses, join: JoinSettings | None) -> tuple[PrivateRedis | None, Access]:
    url, redis = os.environ.get(REDIS_URL), None
    if join:
        job_id, secret = join.info.job_id, join.secret
    else:
        job_id, secret = f"run-{secrets.token_hex(6)}", os.environ.get(SECRET) or secrets.token_hex(32)
    if join and not url:
        fix = "--listen" if join.instructions else "the port, by running the job again"
        with bind(Address(join.listen, join.info.head.port), fix) as trial:
            listen = Address(*trial.getsockname()[:2])
        redis = PrivateRedis(group.folder, listen, redis_password(secret))
    elif not url:
        redis = PrivateRedis(group.folder)
    access = Access(redis.url if redis else str(url), job_id, secret)
    access.write(group.folder / ACCESS_FILE)
    return redis, access
