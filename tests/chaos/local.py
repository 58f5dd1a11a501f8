"""A job under `paceline run`, which restarts what dies."""

import subprocess
from contextlib import suppress

import psutil

from tests.chaos.faults import Fault, signal_one
from tests.system.harness import PACELINE, Run, is_running, wait_until

ACTIONS = {"kill": 40, "freeze": 30, "terminate": 10, "resize": 16, "kill all": 2, "kill launcher": 2}
MOST_REPLICAS = {"trainer": 4, "params": 3, "loader": 2, "tokenizer": 2, "coordinator": 2}


class Local:
    def __init__(self, job):
        self.job = job

    def __enter__(self):
        self.run = Run(self.job)
        return self

    def __exit__(self, *error):
        self.kill_launcher()
        self.run.__exit__(*error)

    def tend(self):
        assert self.run.process.poll() is None, "the job ended"

    def strike(self, rng):
        (action,) = rng.choices(list(ACTIONS), list(ACTIONS.values()))
        if not self.run.members():
            return None
        if action == "resize":
            return self.resize(rng)
        if action == "kill launcher":
            self.kill_launcher()
            self.run = Run(self.job, f"transport={(transport := rng.choice(['auto', 'tcp', 'bus']))}")
            return Fault(action, f"and run again over {transport}")
        if action == "kill all":
            for process in self.processes_of(None):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            return Fault(action, "")
        return signal_one(rng, action, self.processes_of)

    def corrupt(self, rng):
        """Until an audit has found it. A trainer that was killed before that would leave its wrong work."""
        subprocess.run(
            [*PACELINE, "scale", self.run.out, f"trainer={(count := rng.choice([2, 3]))}"],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        self.run.until(
            lambda: len(self.run.members("trainer", "ready")) == len(self.run.members("trainer")) == count,
            "trainers",
        )
        wrong = rng.choice(self.run.members("trainer"))
        (marker := self.job.with_name(f"wrong-{wrong.pid}")).write_text(
            factor := rng.choice(["1.001", "100", "nan"])
        )
        self.run.until(
            lambda: wrong.id in [each.id for each in self.run.members("trainer", "left out")], "its audit"
        )
        psutil.Process(wrong.pid).kill()
        marker.unlink()
        return Fault("wrong gradients", f"times {factor} in {wrong.id}")

    def processes_of(self, service):
        pids = {member.pid for member in self.run.members(service)}
        return [process for process in self.run.descendants() if process.pid in pids]

    def resize(self, rng):
        service = rng.choice(list(MOST_REPLICAS))
        counts = set(range(1, MOST_REPLICAS[service] + 1)) - {self.run.launch.replicas[service]}
        setting = f"{service}={rng.choice(sorted(counts))}"
        for redis in self.processes_of("redis"):  # The request travels through it.
            with suppress(psutil.NoSuchProcess):
                redis.resume()
        subprocess.run([*PACELINE, "scale", self.run.out, setting], check=True, stdout=subprocess.DEVNULL)
        return Fault("resize", setting)

    def kill_launcher(self):
        family = self.run.descendants() if self.run.process.poll() is None else []
        self.run.process.kill()
        self.run.process.wait()
        wait_until(lambda: not any(map(is_running, family)), "the end of the launcher's processes", 30)
