"""`paceline join` and `paceline node`: run some of a job's services on this machine.

A node that is not the head imports neither torch nor the data's libraries, so any service's image runs it.
"""

import getpass
import math
import os
import sys
from dataclasses import replace
from typing import Annotated

from cyclopts import Parameter, validators

from paceline.base.address import Address
from paceline.base.errors import InputError, suggest
from paceline.checkpoint.launch_record import newest_launch
from paceline.checkpoint.run_folder import RunFolder
from paceline.checkpoint.start_refusals import finished_already
from paceline.config.job import AnyJob, ScriptJob
from paceline.config.launch import SERVICES
from paceline.config.machine import DEFAULT_THREADS, cores, gpus
from paceline.launch.backends.base import HIDDEN
from paceline.launch.backends.calls import as_input_error
from paceline.launch.nodes.job_bundle import BUNDLE, JobBundle
from paceline.launch.nodes.join_info import SECRET, JoinInfo
from paceline.launch.nodes.placement import share_of
from paceline.launch.nodes.secret import known_secret
from paceline.service.http import bind
from paceline_launcher.nodes.launch_recorder import wait_for_lease
from paceline_launcher.nodes.worker import NodeSettings, run_worker

_PATIENCE_SECONDS = 600.0


def join(
    url: str,
    /,
    *,
    trainers: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
    patience: Annotated[float, Parameter(validator=validators.Number(gt=0))] = 3600,
) -> int:
    """
    Args:
        url: As that command printed it. The job's secret comes from PACELINE_SECRET.
        trainers: How many to start. By default, one for each GPU.
        patience: How many seconds to wait for the other machine to come, or to come back.
    """
    info = JoinInfo.parse(url)
    secret = known_secret(info.job_id)
    if not secret and sys.stdin.isatty():
        secret = getpass.getpass("the job's secret: ")

    def share(job: AnyJob) -> dict[str, int]:
        return {"trainer": trainers or trainers_here(job)}

    return run_worker(NodeSettings(info, _checked(secret), share, patience, is_scheduled=False))


def node(
    url: str,
    /,
    *,
    service: str | None = None,
    rank_from: str | None = None,
    nodes: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 1,
    http: str | None = None,
) -> int:
    """
    Args:
        url: Where the job's head is, which is the node with the coordinator.
        service: Run this service alone.
        rank_from: Or else a share of all services. This names the variable that holds the node's number.
        nodes: How many nodes share them.
        http: HOST:PORT for the probes of --service, and on the head for the dashboard.
    """
    info, secret = JoinInfo.parse(url), _checked(os.environ.get(SECRET))
    bundle = os.environ.pop(BUNDLE, None)  # It is large, and of no use to the services.
    if service not in (None, *SERVICES):
        raise InputError(f"there is no service {service!r}. {suggest(str(service), SERVICES)}")
    rank = _rank(rank_from, nodes)

    def share(job: AnyJob) -> dict[str, int]:
        if service:
            return {service: job.replicas.coordinator if service == "coordinator" else 1}
        return share_of(replicas_across(job, nodes), rank, nodes)

    is_head = service == "coordinator" or not (service or rank)
    probes = bind(Address.parse(http)) if http and service and not is_head else None
    settings = NodeSettings(info, secret, share, _PATIENCE_SECONDS, is_scheduled=True, http=probes)
    if not is_head:
        return run_worker(settings)
    if not bundle:
        raise InputError(f"{BUNDLE} is not set; `paceline run --on …` gives a job's head its bundle")
    return _run_scheduled_head(settings, JobBundle.load(bundle), nodes, http)


def _run_scheduled_head(settings: NodeSettings, bundle: JobBundle, nodes: int, http: str | None) -> int:
    from paceline_launcher.commands.run_local import report_ending
    from paceline_launcher.nodes.head_startup import JoinSettings, run_head

    info, job = settings.info, bundle.job
    with as_input_error(job.out):
        before = newest_launch(folder := RunFolder(job.out))
        if before and before.job_id == info.job_id and (summary := finished_already(job, folder)):
            return report_ending(summary, folder, None)  # The last head was lost at the very end.
        folder.check_usable()
        wait_for_lease(folder)
        if not (job.train.threads or folder.checkpoints.committed()):
            # The cores that this machine shows say nothing of those that a trainer was given.
            threads = max(math.floor(job.launch.trainer.cpus or 1), 1)
            job = _with_default_threads(job, threads)
            bundle = replace(bundle, job=job) if isinstance(job, ScriptJob) else bundle
    counts, here = replicas_across(job, nodes), settings.share(job)
    job = job.model_copy(update={"replicas": job.replicas.with_processes(counts)})
    elsewhere = {service: count - here.get(service, 0) for service, count in counts.items()}
    if info.head.host == "localhost":  # As PyTorch's operator tells a master, and no other pod.
        info = info._replace(head=Address("0.0.0.0", info.head.port).advertised(None))
    joining = JoinSettings(info, info.listen, bundle, settings.secret, None, elsewhere, http or info.listen)
    summary, signal = run_head(job, folder, joining)
    return report_ending(summary, folder, signal)


def _with_default_threads(job: AnyJob, threads: int) -> AnyJob:
    if isinstance(job, ScriptJob):  # It may have `threads` of its own.
        env = job.launch.env | {DEFAULT_THREADS: str(threads)}
        return job.model_copy(update={"launch": job.launch.model_copy(update={"env": env})})
    return job.model_copy(update={"train": job.train.model_copy(update={"threads": threads})})


def trainers_here(job: AnyJob) -> int:
    by_cores = min(max(cores() // (job.train.threads or 1), 1), job.train.batches_per_step)
    return _usable_gpus(job) or by_cores


def replicas_across(job: AnyJob, nodes: int) -> dict[str, int]:
    """Every node comes to the same numbers, since all are alike."""
    by_cores = max(min(job.train.batches_per_step, nodes * cores()), nodes)
    trainers = job.replicas.trainer or nodes * _usable_gpus(job) or by_cores
    return job.replicas.processes() | {"trainer": trainers}


def _usable_gpus(job: AnyJob) -> int:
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
