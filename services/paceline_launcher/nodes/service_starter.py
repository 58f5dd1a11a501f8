"""Starts the processes of a job on this machine, each with its command line, environment and log."""

import asyncio
import secrets
import signal
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from paceline.base.address import Address
from paceline.bus.access import Access
from paceline.bus.heartbeats import new_member_id
from paceline.checkpoint.run_folder import JOB
from paceline.config.grace_period import checkpoint_seconds
from paceline.config.job import AnyJob
from paceline.config.launch import SERVICES
from paceline.config.load import dump_job
from paceline.launch.nodes.job_bundle import JobBundle
from paceline.launch.redis_server import PrivateRedis
from paceline.launch.service_commands import ERROR_FILE_FLAG, command_of
from paceline.launch.supervision.child_processes import ChildProcesses, Process
from paceline.launch.supervision.restart_policy import ProcessSlot
from paceline.launch.supervision.standby import Standby
from paceline.launch.supervision.supervisor import SupervisedProcess
from paceline.service.admission import PORTABLE

_STANDBY_AFTER_SECONDS = 20.0
"""From a shard's start. Sooner, it would slow that down, and a short job has no use for it."""
_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # A recipe that iterates over a set must do so alike in every trainer.
    "PYTHONUNBUFFERED": "1",
}


@dataclass(frozen=True)
class ServiceSettings:
    access: Access
    logs: Path
    sockets: Mapping[str, int]
    """By service, the descriptor of a socket on which its processes serve HTTP. It outlives them."""
    redis: PrivateRedis | None = None
    listen: str | None = None
    advertise: str | None = None
    """For direct connections from other machines."""


class ServiceStarter:
    def __init__(
        self, group: ChildProcesses, settings: ServiceSettings, job: AnyJob, bundle: JobBundle | None
    ) -> None:
        """With a bundle, the user's code is taken from that, and not from where the job says."""
        self._group, self._settings, self.job = group, settings, job
        self._job_files = dict.fromkeys(SERVICES, self._write(job, JOB))
        self._code = group.folder / f"code-{secrets.token_hex(4)}"
        self._standby: tuple[str, Standby] | None = None
        if bundle:
            unpacked = bundle.unpack(self._code)
            self._job_files |= dict.fromkeys(
                ("trainer", "params", "tokenizer"), self._write(unpacked, "unpacked.toml")
            )

    def set_replicas(self, counts: dict[str, int]) -> None:
        """For a coordinator that starts later."""
        replicas = self.job.replicas.with_processes(counts)
        self._write(self.job.model_copy(update={"replicas": replicas}), JOB)

    def start(self, slot: ProcessSlot) -> SupervisedProcess:
        log = self._settings.logs / f"{slot.name}.log"
        if slot.service == "params" and self.job.replicas.copies == 1:
            asyncio.get_running_loop().call_later(_STANDBY_AFTER_SECONDS, self._start_standby)
            if self._standby and not self._standby[1].is_preparing:
                (member, standby), self._standby = self._standby, None
                if standby.release(log):
                    return self._supervised(slot, member, standby.process, log)
        member, settings = new_member_id(slot.name), self._settings
        inherit = [settings.sockets[slot.service]] if slot.service in settings.sockets else []
        redis = settings.redis if slot.service == "redis" else None
        command = redis.command if redis else self._command(slot.service, member)
        environment = self._environment() | (redis.environment if redis else {})
        environment["LOCAL_RANK"] = str(slot.index)  # A trainer takes that GPU, as under torchrun.
        # A preemption may signal every process, and the checkpoint that it calls for needs Redis.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT} if redis else set())
        try:
            process = self._group.spawn(command, environment, log, inherit)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return self._supervised(slot, member, process, log)

    def _start_standby(self) -> None:
        """The whole job waits for a shard that has no copy, and a new one would first import torch."""
        if not self._standby:
            member, log = new_member_id("params"), self._settings.logs / "params-standby.log"
            self._standby = (
                member,
                Standby(self._group, self._command("params", member), self._environment(), log),
            )

    def _supervised(self, slot: ProcessSlot, member: str, process: Process, log: Path) -> SupervisedProcess:
        return SupervisedProcess(slot, member, process, log, self._error_file(member), str(self._code))

    def _error_file(self, member: str) -> Path:
        return self._group.folder / f"{member}.error"

    def _environment(self) -> dict[str, str]:
        environment = _ENVIRONMENT | self.job.launch.env | self._settings.access.environment()
        return environment | (PORTABLE if self.job.train.portable else {})  # It spares each a second start.

    def _command(self, service: str, member: str) -> list[str]:
        listen, advertise = self._settings.listen, self._settings.advertise
        is_direct = service == "params" or (service == "trainer" and self.job.train.trainers_hold_weights)
        values = {
            "--job-id": self._settings.access.job_id,
            "--member": member,
            ERROR_FILE_FLAG: self._error_file(member),
            "--checkpoint-seconds": checkpoint_seconds(self.job.launch.grace_seconds),
            "--http-socket": self._settings.sockets.get(service),
            "--listen": str(Address(listen)) if is_direct and listen else None,
            # A rank would look the name up here, where it may well stand for loopback.
            "--advertise": str(Address(advertise)) if service == "params" and advertise else None,
        }
        flags = [part for flag, value in values.items() if value for part in (flag, value)]
        return command_of(service, "serve", self._job_files[service], *flags)

    def _write(self, job: AnyJob, name: str) -> Path:
        """The services read a copy, so that editing the job file disturbs no restart."""
        temporary = self._group.folder / f".{name}"
        temporary.write_text(dump_job(job), encoding="utf-8")
        return temporary.replace(self._group.folder / name)
