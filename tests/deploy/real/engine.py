"""Runs what Compose makes of deploy/compose.yaml, with no engine and no images.

A container is its entry point and command, from this checkout, on a machine of a `Network`.
A volume is a folder, whose name takes the place of its mount point in the command and the environment.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from paceline.launch.redis_binary import find_server
from tests.deploy.real.network import Machine, Network
from tests.deploy.real.tools import from_conda_forge
from tests.system.harness import wait_until


def read_project(folder, **variables):
    """As Compose resolves it, in a copy of deploy/ that has secrets of its own."""
    shutil.copy(Path(__file__).parents[3] / "deploy/compose.yaml", folder)
    if not (folder / ".env").exists():
        names = ("PACELINE_SECRET", "REDIS_PASSWORD")
        (folder / ".env").write_text("".join(f"{name}={secrets.token_hex(16)}\n" for name in names))
    command = [from_conda_forge("docker-compose"), "config", "--format=json"]
    environment = {name: str(value) for name, value in variables.items()}
    # It prints a file that it could read again, in which a dollar sign is doubled.
    return json.loads(
        subprocess.check_output(command, cwd=folder, env=environment, text=True).replace("$$", "$")
    )


@dataclass
class Container:
    service: str
    machine: Machine
    wrapper: subprocess.Popen | None = None
    statuses: list[int] = field(default_factory=list)
    is_stopped: bool = False

    def processes(self):
        """PID 1, `supervise`, and the service."""
        return psutil.Process(self.wrapper.pid).children(recursive=True)


class Engine(Network):
    def __init__(self, folder):
        super().__init__(folder)
        self.containers = {}

    def up(self, **variables):
        """Starts all that does not run, in the order of `depends_on`. Returns the status of `prepare`."""
        self.services = read_project(self.folder, **variables)["services"]
        for service, settings in self.services.items():
            for index in range(1, settings.get("scale", 1) + 1):
                if (name := f"{service}-{index}") not in self.containers:
                    self.containers[name] = Container(service, self.add(name))
        self.name("redis", self.containers["redis-1"].machine)
        self.start(first := self.containers["prepare-1"])
        self.until(lambda: not first.wrapper, "prepare")
        if first.statuses[-1] == 0:
            for container in self.containers.values():
                if container is not first and not container.wrapper:
                    assert "prepare" in self.services[container.service]["depends_on"]
                    self.start(container)
        return first.statuses[-1]

    def up_alone(self, service, **variables):
        """A service that has a profile of its name."""
        self.services = read_project(self.folder, COMPOSE_PROFILES=service, **variables)["services"]
        container = self.containers[f"{service}-1"] = Container(service, self.add(f"{service}-1"))
        self.start(container)
        return container

    def stop(self):
        """Redis after the others, which depend on it."""
        for is_last in (False, True):
            chosen = [each for each in self.running() if (each.service == "redis") == is_last]
            for container in chosen:
                container.is_stopped = True
                container.processes()[0].terminate()
            self.until(lambda chosen=chosen: not any(each.wrapper for each in chosen), "the stop")

    def finish(self):
        """The last exit status of each container."""
        self.until(lambda: not self.running(), "every container's end")
        return {name: container.statuses[-1] for name, container in self.containers.items()}

    def until(self, condition, what):
        return wait_until(lambda: self._tend() or condition(), what, 600)

    def running(self):
        return [container for container in self.containers.values() if container.wrapper]

    def log(self, name):
        """Since its last start."""
        return self.containers[name].machine.output

    def start(self, container):
        settings = self.services[container.service]
        assert settings["entrypoint"][:2] == ["tini", "--"], "which is a machine's own init"
        command, env = self._moved(settings, [*settings["entrypoint"][2:], *settings["command"]])
        container.wrapper, container.is_stopped = container.machine.start(*command, env=env), False

    def execute(self, name, *command):
        container = self.containers[name]
        enter = ["nsenter", f"--target={container.processes()[0].pid}", "--net", "--pid", "--uts", "--mount"]
        command, env = self._moved(self.services[container.service], command)
        return subprocess.check_output([*enter, *command], env=env, text=True)

    def _tend(self):
        for container in self.running():
            if (status := container.wrapper.poll()) is not None:
                container.statuses.append(status)
                container.wrapper = None
                restarts = self.services[container.service].get("restart") == "on-failure"
                if status and restarts and not container.is_stopped:
                    self.start(container)

    def _moved(self, settings, command):
        """The command and the environment, with folders for the volumes."""
        folders = {each["target"]: self.folder / each["source"] for each in settings["volumes"]}

        def moved(text):
            for target, folder in folders.items():
                folder.mkdir(exist_ok=True)
                before, equals, path = text.rpartition("=")
                if f"{path}/".startswith(f"{target}/"):
                    return f"{before}{equals}{folder}{path.removeprefix(target)}"
            return text

        programs = [str(Path(sys.executable).parent), str(find_server().parent), os.environ["PATH"]]
        env = {"PATH": os.pathsep.join(programs), "PYTHONUNBUFFERED": "1", "HOME": str(self.folder)}
        env |= {name: moved(value) for name, value in settings["environment"].items()}
        return [*map(moved, command)], env
