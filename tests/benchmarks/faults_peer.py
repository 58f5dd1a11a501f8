"""torchft's stall when one of its replicas is killed.

It listens beyond loopback, so it runs in a network namespace that has nothing else. It is installed into the
user's cache, and never becomes a dependency.
"""

import json
import os
import subprocess
import sys
import time
from itertools import pairwise
from statistics import median

from paceline.launch.redis_binary import cache_folder
from tests.benchmarks.peers import isolated
from tests.benchmarks.workload import plain_parts

SETTINGS = {
    "its defaults": {},
    "tuned": {"heartbeat_timeout_ms": 500, "join_timeout_ms": 100, "quorum_tick_ms": 10},
}
PACKAGES = {
    "torchft==0.2.0": ["--no-deps"],
    "opentelemetry-exporter-otlp-proto-http==1.39.1": [],
}
STEPS_BEFORE, STEPS_AFTER = 10, 4


def stall(job, settings, replicas=2):
    command = isolated([sys.executable, "-m", __name__, "lead", job, json.dumps(settings), str(replicas)])
    environment = os.environ | {"PYTHONPATH": str(install()), "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    if result.returncode:
        sys.exit(f"torchft failed:\n{result.stderr[-3000:]}")
    return float(result.stdout.split()[-1])


def install():
    home = cache_folder() / "bench-torchft"
    if not (home / "installed").exists():
        for package, flags in PACKAGES.items():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", home]
            subprocess.run([*pip, *flags, package], check=True)
        (home / "installed").touch()
    return home


def lead(job, settings, replicas):
    from torchft.coordination import LighthouseServer

    lighthouse = LighthouseServer(bind="127.0.0.1:29510", min_replicas=1, **json.loads(settings))
    command = [sys.executable, "-m", __spec__.name, "replica", job]
    ranks = range(int(replicas))
    processes = [
        subprocess.Popen([*command, str(rank % 2), str(rank)], stdout=subprocess.PIPE, text=True)
        for rank in ranks
    ]
    survivor, victim = processes[0], processes[-1]
    try:
        steps = (line.split()[1:] for line in survivor.stdout if line.startswith("committed"))
        together = (float(at) for at, participants in steps if participants == replicas)
        before = [next(together) for _ in range(STEPS_BEFORE)]
        usual = median(later - earlier for earlier, later in pairwise(before))
        time.sleep(usual / 2)
        victim.kill()
        after = [before[-1], *(float(next(steps)[0]) for _ in range(STEPS_AFTER))]
        print(max(later - earlier for earlier, later in pairwise(after)) - usual)
    finally:
        for process in processes:
            process.kill()
        lighthouse.shutdown()


def replica(job, share, rank):
    import torch
    import torchft

    recipe, model, optimizer, batches = plain_parts(job, int(share), 200)
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def load(state):
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(),
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr="http://127.0.0.1:29510",
        replica_id=f"replica_{rank}",
        hostname="127.0.0.1",
    )
    # Its DistributedDataParallel fails an assertion when a peer dies in a step, so the manager reduces.
    stepper, parameters = torchft.Optimizer(manager, optimizer), list(model.parameters())
    for batch in batches:
        step = manager.current_step()
        stepper.zero_grad()
        recipe.loss(model, batch).backward()
        flat = torch.cat([each.grad.flatten() for each in parameters])
        manager.allreduce(flat).wait()
        for parameter, mean in zip(
            parameters, flat.split([each.numel() for each in parameters]), strict=True
        ):
            parameter.grad = mean.view_as(parameter)
        stepper.step()
        if manager.current_step() > step:
            print("committed", time.monotonic(), manager.num_participants(), flush=True)


if __name__ == "__main__":
    {"lead": lead, "replica": replica}[sys.argv[1]](*sys.argv[2:])
