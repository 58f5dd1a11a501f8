"""A job whose services are started by hand on four hosts, each a network namespace.

The hosts hang on a bridge in a fifth namespace, so that no packet leaves them. A partition is a wrong
hardware address in the two hosts' neighbour tables, which loses packets without a word. Each process also
has a process namespace of its own, so no memory is shared. Only the run folder is common to all.
"""

import os
import secrets
import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import psutil

from paceline.launch.redis_binary import find_server
from tests.chaos.faults import OUTAGE_SECONDS, Fault, signal_one
from tests.system.harness import is_running, wait_until

ACTIONS = {
    "kill": 20,
    "freeze": 15,
    "terminate": 5,
    "resize": 8,
    "partition": 30,
    "isolate": 20,
    "kill host": 2,
}
LAYOUT = {
    1: ["redis"],
    2: ["coordinator", "loader", "tokenizer", "trainer"],
    3: ["params", "trainer", "tokenizer"],
    4: ["params", "coordinator", "loader"],
}
EXTRAS = [(4, "trainer"), (2, "params"), (3, "loader")]


def ip(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True)


def address(host):
    return f"10.77.0.{host}"


def hardware(host):
    return f"02:00:00:00:00:{host:02x}"


@dataclass
class Place:
    host: int
    service: str
    wrapper: subprocess.Popen | None = None
    is_wanted: bool = True

    def processes(self):
        if self.wrapper and self.wrapper.poll() is None:
            return psutil.Process(self.wrapper.pid).children()
        return []


class Hosts:
    def __init__(self, job):
        if os.geteuid():
            sys.exit("network namespaces need root")
        self.job, self.prefix, self.password = job, f"paceline-{os.getpid()}", secrets.token_hex(16)
        self.places = [Place(host, service) for host, services in LAYOUT.items() for service in services]
        self.extras = [Place(*extra, is_wanted=False) for extra in EXTRAS]
        self.places += self.extras
        self.cuts = []

    def __enter__(self):
        with ExitStack() as stack:
            switch = f"{self.prefix}-switch"
            for namespace in (switch, *map(self.namespace, LAYOUT)):
                ip("netns", "add", namespace)
                stack.callback(ip, "netns", "delete", namespace)
            ip("-n", switch, "link", "add", "bridge", "up", "type", "bridge")
            for host in LAYOUT:
                self.plug_in(host, switch)
            self.wire()
            stack.callback(self.kill_all)
            self.cleanup = stack.pop_all()
        return self

    def __exit__(self, *_):
        self.cleanup.close()

    def namespace(self, host):
        return f"{self.prefix}-{host}"

    def plug_in(self, host, switch):
        here, port = ("-n", self.namespace(host)), f"port{host}"
        ip(
            *here,
            "link",
            "add",
            "eth0",
            "address",
            hardware(host),
            "type",
            "veth",
            "peer",
            port,
            "netns",
            switch,
        )
        ip("-n", switch, "link", "set", port, "master", "bridge", "up")
        ip(*here, "address", "add", f"{address(host)}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            ip(*here, "link", "set", device, "up")

    def wire(self):
        for host in LAYOUT:
            lines = [
                f"neigh replace {address(other)} dev eth0 nud permanent lladdr "
                + hardware(99 if {host, other} in self.cuts else other)
                for other in LAYOUT.keys() - {host}
            ]
            command = ["ip", "-n", self.namespace(host), "-batch", "-"]
            subprocess.run(command, input="\n".join(lines), text=True, check=True)

    def tend(self):
        """Restarts what has died, as a cluster's scheduler would."""
        assert not (summary := self.job.parent / "run/summary.json").exists(), summary.read_text()
        for place in self.places:
            if place.is_wanted and (place.wrapper is None or place.wrapper.poll() is not None):
                self.start(place)

    def start(self, place):
        listen = ("--listen", address(place.host)) if place.service in ("params", "trainer") else ()
        command = [sys.executable, "-m", f"paceline_{place.service}", "serve", self.job, *listen]
        if place.service == "redis":
            command = [find_server(), "--bind", address(1), "--requirepass", self.password, "--save", ""]
        isolated = [
            "ip",
            "netns",
            "exec",
            self.namespace(place.host),
            "unshare",
            "--pid",
            "--kill-child",
            "--mount-proc",
        ]
        access = {
            "PACELINE_REDIS_URL": f"redis://:{self.password}@{address(1)}",
            "PACELINE_SECRET": self.password,
        }
        with (self.job.parent / f"host-{place.host}-{place.service}.log").open("a") as log:
            place.wrapper = subprocess.Popen(
                [*isolated, *command], env=os.environ | access, stdout=log, stderr=log
            )

    def strike(self, rng):
        (action,) = rng.choices(list(ACTIONS), list(ACTIONS.values()))
        host, other = rng.sample(list(LAYOUT), 2)
        if action in ("partition", "isolate"):
            others = [other] if action == "partition" else sorted(LAYOUT.keys() - {host})
            return self.cut(action, host, others, rng.choice([*OUTAGE_SECONDS, *OUTAGE_SECONDS, 17.0]))
        if action == "kill host":
            self.kill([place for place in self.places if place.host == host])
            return Fault(action, str(host))
        if action == "resize":
            extra = rng.choice(self.extras)
            extra.is_wanted = not extra.is_wanted
            self.kill([extra])
            return Fault(action, f"{'add' if extra.is_wanted else 'remove'} a {extra.service}")
        return signal_one(
            rng, action, lambda service: self.processes(p for p in self.places if p.service == service)
        )

    def cut(self, kind, host, others, seconds):
        pairs = [{host, other} for other in others]
        self.cuts += pairs
        self.wire()

        def mend():
            for pair in pairs:
                self.cuts.remove(pair)
            self.wire()

        return Fault(kind, f"host {host} from {others} for {seconds} s", mend, seconds)

    def processes(self, places):
        return [process for place in places for process in place.processes()]

    def kill(self, places):
        processes = self.processes(places)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for place in places:
            if place.wrapper:
                place.wrapper.kill()
                place.wrapper.wait()
        wait_until(lambda: not any(map(is_running, processes)), "the processes' end", 30)

    def kill_all(self):
        self.kill(self.places)
