"""Starts the processes of a job on this machine, each with its command line, environment and log."""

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
from paceline.launch.supervision.child_processes import ChildProcesses
from paceline.launch.supervision.restart_policy import ProcessSlot
from paceline.launch.supervision.supervisor import SupervisedProcess
from paceline.service.admission import PORTABLE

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
        member, settings = new_member_id(slot.name), self._settings
        log, error_file = settings.logs / f"{slot.name}.log", self._group.folder / f"{member}.error"
        inherit = [settings.sockets[slot.service]] if slot.service in settings.sockets else []
        redis = settings.redis if slot.service == "redis" else None
        command = redis.command if redis else self._command(slot.service, member, error_file)
        environment = _ENVIRONMENT | self.job.launch.env | settings.access.environment()
        environment |= PORTABLE if self.job.train.portable else {}  # It spares each a second start.
        environment["LOCAL_RANK"] = str(slot.index)  # A trainer takes that GPU, as under torchrun.
        environment |= redis.environment if redis else {}
        # A preemption may signal every process, and the checkpoint that it calls for needs Redis.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT} if redis else set())
        try:
            process = self._group.spawn(command, environment, log, inherit)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return SupervisedProcess(slot, member, process, log, error_file, str(self._code))

    def _command(self, service: str, member: str, error_file: Path) -> list[str]:
        listen, advertise = self._settings.listen, self._settings.advertise
        is_direct = service == "params" or (service, self.job.train.mode) == ("trainer", "allreduce")
        values = {
            "--job-id": self._settings.access.job_id,
            "--member": member,
            ERROR_FILE_FLAG: error_file,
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
