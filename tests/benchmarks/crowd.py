"""What a batch costs the coordinator, Redis and a shard, among 4 to 256 trainers.

The trainers are the real service with a model that computes next to nothing, many to a process. Costs are
processor time, which the trainers' share of the cores does not change. A step has a batch for each trainer.
A job also has a standing cost, of heartbeats, repeated orders and the dashboard's questions. That is measured
while every trainer holds its batch, and left out of a batch's cost.
"""

import asyncio
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import tomli_w

from tests.system.harness import Run, StepWatch, running

CROWDS = (4, 16, 64, 256)
SECONDS = 10.0
SMALL, LARGE = 1024, 1 << 20
WATCHED = ("coordinator", "redis", "params")
RECIPE = """
import os, time, paceline, torch

class Light(paceline.Recipe):
    def build(self):
        return torch.nn.ParameterList([torch.zeros(self.options["size"])])

    def loss(self, model, batch):
        while os.path.exists(__file__ + ".hold"):
            time.sleep(1)
        return model[0].sum()
"""


def main():
    print(f"Processor time, in µs a batch + standing ms a second, over {SECONDS:.0f} s each, on direct TCP:")
    print(f"  trainers  parameters  batches/s {' '.join(f'{name:>14}' for name in WATCHED)}")
    cases = [*((trainers, SMALL) for trainers in CROWDS), (16, LARGE)]
    costs = {case: measure(*case) for case in cases}
    extra = costs[16, LARGE]["params"] - costs[16, SMALL]["params"]
    print(f"A shard serves and folds {4 * (LARGE - SMALL) / extra / 1e9:.1f} GB of parameters a second.")


def measure(trainers, size):
    with tempfile.TemporaryDirectory(prefix="paceline-bench-") as scratch, ExitStack() as stack:
        job = write_job(Path(scratch), trainers, size)
        run, steps = stack.enter_context(Run(job)), StepWatch(Path(scratch, "run"))
        run.until_ready("coordinator", 1)
        for _ in range(2):
            stack.enter_context(running([sys.executable, "-m", __spec__.name, job, trainers // 2]))
        run.until_ready("trainer", trainers)
        processes = {name: psutil.Process(run.members(name)[0].pid) for name in WATCHED}

        def reading(after_steps):
            target = steps.poll() + after_steps
            run.until(lambda: steps.poll() >= target, f"step {target}")
            used = {name: sum(each.cpu_times()[:2]) for name, each in processes.items()}
            return {"batches": trainers * steps.poll(), "seconds": time.monotonic(), **used}

        def growth(steps_before, steps_after):
            before = reading(steps_before)
            time.sleep(SECONDS)
            return {name: value - before[name] for name, value in reading(steps_after).items()}

        busy = growth(4, 1)
        Path(scratch, "light.py.hold").touch()
        time.sleep(2)
        held = growth(0, 0)
        assert (held["batches"], len(run.members("trainer", "ready"))) == (0, trainers)
    standing = {name: held[name] / held["seconds"] for name in WATCHED}
    costs = {name: (busy[name] - standing[name] * busy["seconds"]) / busy["batches"] for name in WATCHED}
    cells = " ".join(f"{1e6 * costs[name]:8.0f} + {1e3 * standing[name]:3.0f}" for name in WATCHED)
    print(f"  {trainers:8}  {size:10,}  {busy['batches'] / busy['seconds']:9.0f} {cells}", flush=True)
    return costs


def write_job(folder, trainers, size):
    (folder / "light.py").write_text(RECIPE)
    (folder / "text.txt").write_text("\n\n".join(f"document {number}" for number in range(100_000)))
    job = {
        "out": "run",
        "transport": "tcp",
        "data": {"path": "text.txt", "max_length": 32, "batch_size": 1, "packing": "concat"},
        "model": {"recipe": "light.py:Light", "size": size},
        "optimizer": {"name": "sgd", "lr": 1e-3},
        "train": {"steps": 10**6, "batches_per_step": trainers, "threads": 1},
        "replicas": {"trainer": 0},
    }
    (folder / "job.toml").write_text(tomli_w.dumps(job))
    return folder / "job.toml"


async def host_trainers(file, count):
    from paceline.config.load import load_trainer_job
    from paceline.service.discovery import find_access
    from paceline.service.options import ServeOptions
    from paceline.service.service import Service
    from paceline_trainer import service as server

    options, job = ServeOptions(), load_trainer_job(file)
    access = find_access(options.job_id, file)

    async def serve():
        async with access.bus() as bus:
            await Service("trainer", bus, options, access.secret).run(
                lambda own: server.main(own, job, on_disk=False)
            )

    await asyncio.gather(*(serve() for _ in range(count)))


if __name__ == "__main__":
    if sys.argv[1:]:
        import uvloop

        uvloop.run(host_trainers(Path(sys.argv[1]), int(sys.argv[2])))
    else:
        main()
