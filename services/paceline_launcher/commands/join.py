"""`paceline join` and `paceline node`: run some of a job's services on this machine.

A node that is not the head imports neither torch nor the data's libraries, so any service's image runs it.
"""

import getpass
import math
import os
import sys
import time
from collections.abc import Callable

import uvloop

from paceline.base.address import Address
from paceline.base.errors import InputError, JobError, suggest
from paceline.base.terminal import echo
from paceline.checkpoint.folder_lease import LAPSE_SECONDS
from paceline.checkpoint.launch_record import live_launch, newest_launch
from paceline.checkpoint.run_folder import RunFolder
from paceline.checkpoint.start_refusals import already_running, finished_already
from paceline.config.job import Job
from paceline.config.launch import SERVICES
from paceline.config.machine import cores, gpus
from paceline.launch.backends.base import HIDDEN
from paceline.launch.child_processes import ChildProcesses
from paceline.launch.job_bundle import BUNDLE, Bundle
from paceline.launch.join_info import SECRET, JoinInfo
from paceline.launch.node_placement import share_of
from paceline.launch.secret import known_secret
from paceline.launch.service_commands import LAUNCHER
from paceline.service.http import bind
from paceline.service.logs import log_format_in, start_logging
from paceline.wire.messages.nodes import HeadState
from paceline_launcher.display import outlast_the_reader
from paceline_launcher.log_tail import OWN_LOG
from paceline_launcher.node_supervisor import Follower, Role

_PATIENCE_SECONDS = 600.0


def join_job(url: str, trainers: int | None, patience: float) -> int:
    invite = JoinInfo.parse(url)
    secret = known_secret(invite.job_id)
    if not secret and sys.stdin.isatty():
        secret = getpass.getpass("the job's secret: ")
    role = Role(lambda job: {"trainer": trainers or trainers_here(job)}, patience, is_needed=False)
    head, signal = _follow(invite, _checked(secret), role)
    if head and head.state == "failed":
        raise JobError(f"the job has failed: {head.error}")
    return _farewell(head, signal)


def run_node(url: str, service: str | None, rank_from: str | None, nodes: int, http: str | None) -> int:
    invite, secret = JoinInfo.parse(url), _checked(os.environ.get(SECRET))
    bundle = os.environ.pop(BUNDLE, None)  # It is large, and of no use to the services.
    if service not in (None, *SERVICES):
        raise InputError(f"there is no service {service!r}. {suggest(str(service), SERVICES)}")
    rank = _rank(rank_from, nodes)

    def share(job: Job) -> dict[str, int]:
        if service:
            return {service: job.replicas.coordinator if service == "coordinator" else 1}
        return share_of(replicas_across(job, nodes), rank, nodes)

    if service == "coordinator" or not (service or rank):
        if not bundle:
            raise InputError(f"{BUNDLE} is not set; `paceline run --on …` gives a job's head its bundle")
        return _lead(invite, secret, Bundle.load(bundle), share, nodes, http)
    probes = bind(Address.parse(http)) if http and service else None
    return _farewell(*_follow(invite, secret, Role(share, _PATIENCE_SECONDS, is_needed=True, http=probes)))


def _lead(
    invite: JoinInfo,
    secret: str,
    bundle: Bundle,
    share: Callable[[Job], dict[str, int]],
    nodes: int,
    http: str | None,
) -> int:
    from paceline.launch.submit import blaming_out
    from paceline_launcher.commands.run import conclude
    from paceline_launcher.head import Opening, lead

    with blaming_out(bundle.job.out):
        folder = RunFolder(bundle.job.out)
        before = newest_launch(folder)
        if before and before.job_id == invite.job_id and (summary := finished_already(bundle.job, folder)):
            return conclude(summary, folder, None)  # The last head was lost after it dismissed the others.
        job = _take_over(bundle.job, folder)
    counts, here = replicas_across(job, nodes), share(job)
    job = job.model_copy(update={"replicas": job.replicas.model_copy(update=counts)})
    elsewhere = {service: count - here.get(service, 0) for service, count in counts.items()}
    if invite.head.host == "localhost":  # As PyTorch's operator tells a master, and no other pod.
        invite = invite._replace(head=Address("0.0.0.0", invite.head.port).advertised(None))
    opening = Opening(invite, invite.listen, bundle, secret, elsewhere=elsewhere, http=http or invite.listen)
    summary, signal = lead(job, folder, opening)
    return conclude(summary, folder, signal)


def _take_over(job: Job, folder: RunFolder) -> Job:
    """From a head that was lost with its machine, whose hold on the folder must first lapse."""
    folder.check_usable()
    deadline = time.monotonic() + 2 * LAPSE_SECONDS
    while holder := live_launch(folder) or folder.live_generation():
        if time.monotonic() > deadline:
            raise already_running(folder, holder)
        echo(f"waiting for the hold of {holder.host} on {folder.location} to lapse", flush=True)
        time.sleep(2)
    if job.train.threads or folder.checkpoints.committed():
        return job
    # The cores that this machine shows say nothing of those that a trainer was given.
    threads = max(math.floor(job.launch.trainer.cpus or 1), 1)
    return job.model_copy(update={"train": job.train.model_copy(update={"threads": threads})})


def _follow(invite: JoinInfo, secret: str, role: Role) -> tuple[HeadState | None, int | None]:
    async def follow(family: ChildProcesses) -> tuple[HeadState | None, int | None]:
        access = invite.access(secret)
        async with access.bus() as bus:
            follower = Follower(bus, access, invite, role, family)
            return await follower.run(), follower.signal

    outlast_the_reader()
    with ChildProcesses() as family:
        start_logging(LAUNCHER, LAUNCHER, family.folder / OWN_LOG, log_format_in(os.environ))
        return uvloop.run(follow(family))


def _farewell(head: HeadState | None, signal: int | None) -> int:
    if head is None:
        return 128 + (signal or 0)
    echo(f"the job has {head.state}")
    return 0


def trainers_here(job: Job) -> int:
    by_cores = min(max(cores() // (job.train.threads or 1), 1), job.train.batches_per_step)
    return _usable_gpus(job) or by_cores


def replicas_across(job: Job, nodes: int) -> dict[str, int]:
    """Every node comes to the same numbers, since all are alike."""
    by_cores = max(min(job.train.batches_per_step, nodes * cores()), nodes)
    trainers = job.replicas.trainer or nodes * _usable_gpus(job) or by_cores
    return job.replicas.model_dump() | {"trainer": trainers}


def _usable_gpus(job: Job) -> int:
    return gpus() if job.train.device in ("auto", "cuda") else 0


def _rank(variable: str | None, nodes: int) -> int:
    value = os.environ.get(variable, "") if variable else "0"
    if not value.isdecimal() or int(value) >= nodes:
        raise InputError(f"{variable} should be this node's number, from 0 to {nodes - 1}, not {value!r}")
    return int(value)


def _checked(secret: str | None) -> str:
    if not secret or secret == HIDDEN:
        raise InputError(
            f"{SECRET} is not set. Set it to the job's secret, which is the same on every machine."
        )
    return secret
