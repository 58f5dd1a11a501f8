"""Two sites with a limited link between them. They are network namespaces, so it needs root."""

import json
import os
import re
import secrets
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from tests.chaos.hosts import ip
from tests.system.harness import PACELINE, Results, running, wait_until


@contextmanager
def two_sites(megabits):
    """The command that enters each."""
    if os.geteuid():
        sys.exit("network namespaces need root")
    names = [f"paceline-{os.getpid()}-{site}" for site in "ab"]
    with ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "wan", "type", "veth", "peer", "wan", "netns", names[1])
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"10.78.0.{number}/24", "dev", "wan")
            for interface in ("lo", "wan"):
                ip("-n", name, "link", "set", interface, "up")
            limit = f"qdisc add dev wan root tbf rate {megabits}mbit burst 128kb latency 50ms"
            subprocess.run(["tc", "-n", name, *limit.split()], check=True)
        yield [("ip", "netns", "exec", name) for name in names]


def bytes_carried(site):
    counts = json.loads(subprocess.check_output([*site, "ip", "-j", "-s", "link", "show", "wan"]))[0][
        "stats64"
    ]
    return counts["rx"]["bytes"] + counts["tx"]["bytes"]


def run_across(sites, job, *settings):
    """With one trainer at each site, and the other services at the first. Returns the lines of metrics."""
    out, log = job.parent / f"run-{secrets.token_hex(4)}", job.with_name("output.txt")
    environment = os.environ | {"PACELINE_SECRET": secrets.token_hex(32), "PYTHONUNBUFFERED": "1"}
    head = [*PACELINE, "run", job, f"out={out}", "replicas.trainer=0", *settings, "--listen", "10.78.0.1"]
    with ExitStack() as stack:
        options = {
            "env": environment,
            "stdout": stack.enter_context(log.open("w")),
            "stderr": subprocess.STDOUT,
        }
        run = stack.enter_context(running([*sites[0], *head], **options))
        url = wait_until(lambda: re.search(r"paceline://\S+", log.read_text()), "the URL to join")[0]
        for site in sites:  # With a process namespace of its own, the far site shares no memory.
            apart = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"] if site is sites[1] else []
            stack.enter_context(running([*site, *apart, *PACELINE, "join", url, "--trainers=1"], **options))
        assert run.wait(900) == 0, log.read_text()
    return Results(out).metrics
