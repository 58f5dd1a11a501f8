"""Docker: a container for each process, on a network of the job's own, on this machine's engine.

Each container is given the paths that its service uses, under the same names. Secrets go from the
environment of the `docker` command to the container's, and only their names are arguments.
"""

import csv
import io
import json
import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.checkpoint.launch_record import State
from paceline.checkpoint.submission_record import Submission
from paceline.config.job import AnyJob
from paceline.config.launch import Mount, mebibytes
from paceline.launch.backends.base import (
    JobPayload,
    Scheduler,
    SchedulerReport,
    Unanswered,
    refuse_to_scale_head,
)
from paceline.launch.backends.calls import Program
from paceline.launch.nodes.job_bundle import BUNDLE, as_variable
from paceline.launch.nodes.join_info import HTTP_PORT, SECRET, container_command
from paceline.launch.nodes.placement import HEAD

docker = Program(
    "docker",
    "Install Docker, or choose another --on.",
    r"cannot connect to the docker|error during connect|timeout|\bEOF\b|deadline exceeded"
    r"|no such (object|container)",  # It went between two calls.
)

_ENDINGS: dict[int, State] = {0: "succeeded", 130: "stopped", 143: "stopped"}
_PULL_SECONDS = 3600
_MOST_RESTARTS = 5


class Docker(Scheduler):
    NAME = "docker"

    def check(self) -> None:
        try:
            docker("version", "--format", "{{.Server.Version}}", seconds=30)
        except Unanswered as error:
            raise InputError(f"{error}\nStart the Docker engine.") from None

    def count_trainers(self, job: AnyJob) -> int:
        return job.replica_counts()["trainer"]

    def describe(self, payload: JobPayload) -> str:
        submission = payload.submission
        commands = [
            _create_network(submission),
            *(self._run(submission, *each) for each in _replicas(submission)),
        ]
        exports = [f"export {name}={shlex.quote(value)}" for name, value in _variables(payload).items()]
        return "".join(f"{line}\n" for line in [*exports, *(shlex.join(["docker", *c]) for c in commands)])

    def submit(self, payload: JobPayload) -> str:
        submission = payload.submission
        for service, paths in submission.paths.items():
            for path in (path for path, writes in paths.items() if writes):
                if not any(mount.holds(path) for mount in self.mounts(service)):
                    Path(path).mkdir(parents=True, exist_ok=True)
        if not self._networks(submission):
            docker(*_create_network(submission))
        self._start(submission, _replicas(submission), _variables(payload))
        return submission.name

    def find(self, submission: Submission) -> str | None:
        head = self._containers(submission).get(_name(submission, HEAD, 0))
        return submission.name if head and head["State"]["Status"] != "created" else None

    def poll(self, submission: Submission) -> SchedulerReport | None:
        containers = self._containers(submission)
        if not (head := containers.get(_name(submission, HEAD, 0))):
            return None
        if head["State"]["Status"] in ("exited", "dead"):
            status = head["State"]["ExitCode"]
            return SchedulerReport(_ENDINGS.get(status, "failed"), _explain(head))
        for service in submission.replicas:
            own = [
                each for name, each in containers.items() if name.startswith(f"{submission.name}-{service}-")
            ]
            if own and all(_has_given_up(each) for each in own):
                return SchedulerReport("failed", _explain(own[0]))
        ports = (head["NetworkSettings"]["Ports"] or {}).get(f"{HTTP_PORT}/tcp")
        url = f"http://127.0.0.1:{ports[0]['HostPort']}" if ports else None
        status = head["State"]["Status"]
        return SchedulerReport("running" if status == "running" else "pending", status, url)

    def logs(self, submission: Submission, last: int | None) -> dict[str, list[str]]:
        return {
            name: docker("logs", f"--tail={last or 'all'}", name, with_errors=True).splitlines()
            for name in self._containers(submission)
        }

    def interrupt(self, submission: Submission) -> None:
        """The head dismisses the others, once the checkpoint is written."""
        if (head := _name(submission, HEAD, 0)) in self._containers(submission):
            docker("stop", head, seconds=self.config.grace_seconds + 30)

    def release(self, submission: Submission) -> None:
        if containers := self._containers(submission):
            docker("rm", "--force", *containers)
        if networks := self._networks(submission):
            docker("network", "rm", *networks)

    def scale(self, submission: Submission, replicas: Mapping[str, int]) -> None:
        refuse_to_scale_head(replicas)
        containers = self._containers(submission)
        given = dict(each.split("=", 1) for each in containers[_name(submission, HEAD, 0)]["Config"]["Env"])
        secrets = {name: given[name] for name in (SECRET, *self.config.secrets)}
        wanted = [(service, index) for service, count in replicas.items() for index in range(count)]
        self._start(submission, wanted, secrets)
        scaled = tuple(f"{submission.name}-{service}-" for service in replicas)
        kept = {_name(submission, *replica) for replica in wanted}
        if spare := [name for name in containers if name.startswith(scaled) and name not in kept]:
            docker("stop", *spare, seconds=self.config.grace_seconds + 30)
            docker("rm", "--force", *spare)

    def _start(
        self, submission: Submission, wanted: list[tuple[str, int]], variables: dict[str, str]
    ) -> None:
        containers = self._containers(submission)
        for replica in wanted:
            if (name := _name(submission, *replica)) not in containers:
                environment = {**os.environ, **variables}
                docker(*self._run(submission, *replica), environment=environment, seconds=_PULL_SECONDS)
            elif containers[name]["State"]["Status"] == "created":
                docker("start", name)

    def _containers(self, submission: Submission) -> dict[str, Json]:
        ids = docker("ps", "--all", "--quiet", f"--filter=label={_label(submission)}").split()
        found = json.loads(docker("inspect", *ids)) if ids else []
        return {each["Name"].lstrip("/"): each for each in found}

    def _networks(self, submission: Submission) -> list[str]:
        return docker("network", "ls", "--quiet", f"--filter=label={_label(submission)}").split()

    def _run(self, submission: Submission, service: str, index: int) -> list[str]:
        own, is_head = self.config.resources(service), service == HEAD
        gpus = ",".join(str(index * own.gpus + each) for each in range(own.gpus))
        # The files that it writes should be this user's, of whom the image knows nothing.
        variables = {"HOME": "/tmp", "USER": "paceline", **self.config.env}
        options = [
            ("name", _name(submission, service, index)),
            ("label", _label(submission)),
            ("network", submission.name),
            ("network-alias", is_head and submission.name),
            ("publish", is_head and f"127.0.0.1::{HTTP_PORT}"),
            ("restart", not is_head and f"on-failure:{_MOST_RESTARTS}"),
            ("stop-signal", is_head and "SIGINT"),  # After a SIGTERM, the others would wait for its return.
            ("stop-timeout", self.config.grace_seconds),
            ("user", f"{os.getuid()}:{os.getgid()}"),
            ("cpus", own.cpus),
            ("memory", own.memory and f"{mebibytes(own.memory)}m"),
            ("gpus", gpus and f'"device={gpus}"'),
            *(("mount", _spell(mount)) for mount in self._all_mounts(submission, service)),
            *(("env", f"{name}={value}") for name, value in variables.items()),
            *(("env", name) for name in (SECRET, *self.config.secrets, is_head and BUNDLE)),
        ]
        flags = [f"--{name}={value}" for name, value in options if value]
        return [
            "run",
            "--detach",
            *flags,
            self.config.image_of(service),
            *container_command(submission.name, service),
        ]

    def _all_mounts(self, submission: Submission, service: str) -> list[Mount]:
        mounts = self.mounts(service)
        for path, writes in submission.paths[service].items():
            if not any(mount.holds(path) and not (writes and mount.is_read_only) for mount in mounts):
                mounts.append(Mount(path, path, is_read_only=not writes))
        return mounts


def _replicas(submission: Submission) -> list[tuple[str, int]]:
    others = [(name, n) for name, count in submission.replicas.items() if name != HEAD for n in range(count)]
    return [*others, (HEAD, 0)]


def _name(submission: Submission, service: str, index: int) -> str:
    return f"{submission.name}-{service}-{index}"


def _label(submission: Submission) -> str:
    return f"paceline.job={submission.name}"


def _create_network(submission: Submission) -> list[str]:
    return ["network", "create", f"--label={_label(submission)}", submission.name]


def _variables(payload: JobPayload) -> dict[str, str]:
    return {**payload.secrets, BUNDLE: as_variable(payload.bundle or "")}


def _spell(mount: Mount) -> str:
    """Docker reads it as a line of CSV."""
    kind = "bind" if mount.source.startswith("/") else "volume"
    fields = [f"type={kind}", f"source={mount.source}", f"target={mount.target}"]
    csv.writer(line := io.StringIO()).writerow([*fields, *(["readonly"] if mount.is_read_only else [])])
    return line.getvalue().removesuffix("\r\n")


def _has_given_up(container: Json) -> bool:
    return container["State"]["Status"] in ("exited", "dead") and container["State"]["ExitCode"] != 0


def _explain(container: Json) -> str:
    state = container["State"]
    cause = "ran out of memory" if state.get("OOMKilled") else f"exited with status {state['ExitCode']}"
    return f"{container['Name'].lstrip('/')} {cause}" + (f": {state['Error']}" if state.get("Error") else "")
