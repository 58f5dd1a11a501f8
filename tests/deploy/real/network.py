"""Machines on a network of their own: namespaces on one bridge, from which no packet leaves.

Each command also gets process, mount and host name namespaces, with an init, so that killing it ends all
that it has started. Only the files are common to all.
"""

import os
import subprocess
from contextlib import ExitStack

import psutil

from tests.chaos.hosts import hardware, ip
from tests.deploy.real.tools import from_debian
from tests.deploy.samples import PROCESSOR
from tests.system.harness import is_running, wait_until

_AS_HOST = 'mount --bind "$1" /etc/hosts && hostname "$2" && shift 2 && exec tini -- "$@"'


class Network(ExitStack):
    def __init__(self, folder):
        super().__init__()
        assert os.geteuid() == 0, "network namespaces need root"
        from_debian("ip", "iproute2")
        from_debian("tini")
        self.folder, self.hosts, self._names = folder, folder / "hosts", {}
        self._prefix, self._count = f"paceline-{os.getpid()}-{id(self):x}", 0

    def __enter__(self):
        self.switch = self._namespace("switch")
        ip("-n", self.switch, "link", "add", "bridge", "up", "type", "bridge")
        return self

    def add(self, name):
        self._count += 1
        machine = Machine(self, name, self._namespace(self._count), self._count)
        here, port = ("-n", machine.namespace), machine.port
        card = ("eth0", "address", hardware(self._count), "type", "veth")
        ip(*here, "link", "add", *card, "peer", port, "netns", self.switch)
        ip(*here, "address", "add", f"{machine.address}/24", "dev", "eth0")
        ip(*here, "link", "set", "lo", "up")
        ip(*here, "link", "set", "eth0", "up")
        machine.plug_in()
        self.callback(machine.kill)
        self.name(name, machine)
        return machine

    def name(self, name, machine):
        self._names[name] = machine.address
        lines = [f"{address} {name}\n" for name, address in {"localhost": "127.0.0.1", **self._names}.items()]
        self.hosts.write_text("".join(lines))

    def _namespace(self, suffix):
        ip("netns", "add", namespace := f"{self._prefix}-{suffix}")
        self.callback(ip, "netns", "delete", namespace)
        return namespace


class Machine:
    def __init__(self, network, name, namespace, number):
        self.name, self.namespace, self._network = name, namespace, network
        self.address, self.port = f"10.79.0.{number}", f"port{number}"
        self.log = network.folder / f"{name}.out"
        self._processes = []

    @property
    def output(self):
        return self.log.read_text()

    def start(self, *command, env=None):
        """What it prints takes the place of the machine's earlier output."""
        env = env and PROCESSOR | env
        with self.log.open("w") as log:
            process = subprocess.Popen(self._inside(command), env=env, stdout=log, stderr=log)
        self._processes.append(process)
        return process

    def run(self, *command, env=None):
        return subprocess.check_output(self._inside(command), env=env, text=True, timeout=180)

    def signal(self, process, number):
        """To the init, which passes it on."""
        psutil.Process(process.pid).children()[0].send_signal(number)

    def lose(self):
        """The cable goes first, so that nobody hears a connection close."""
        ip("-n", self._network.switch, "link", "set", self.port, "nomaster")
        self.kill()

    def plug_in(self):
        ip("-n", self._network.switch, "link", "set", self.port, "master", "bridge", "up")

    def kill(self):
        for process in (each for each in self._processes if each.poll() is None):
            children = psutil.Process(process.pid).children(recursive=True)
            process.kill()
            process.wait()
            wait_until(lambda children=children: not any(map(is_running, children)), "the processes' end", 30)

    def _inside(self, command):
        apart = ["unshare", "--pid", "--uts", "--kill-child", "--mount-proc"]
        as_host = ["sh", "-c", _AS_HOST, "sh", self._network.hosts, self.name]
        return [*map(str, ["ip", "netns", "exec", self.namespace, *apart, *as_host, *command])]
