"""Writes small jobs, runs them through the real command, and reads their run folders."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import tomli_w

from paceline.checkpoint.launch_record import live_launch
from paceline.checkpoint.run_folder import RunFolder
from tests.warm.starts import is_template

PACELINE = [sys.executable, "-m", "paceline_launcher"]
WORDS = "the quick brown fox jumps over a lazy dog while seven wizards box and vex".split()  # noqa: SIM905
DEADLINE_SECONDS = 180


def write_text(path, documents, seed):
    rng = random.Random(seed)
    path.write_text("\n\n".join(" ".join(rng.choices(WORDS, k=rng.randint(2, 25))) for _ in range(documents)))


def write_llama_job(folder, **train):
    """Large enough for its pulls and pushes over TCP to go in buckets."""
    llama = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4}
    model = {"recipe": "lm", "config": llama | {"num_hidden_layers": 3}}
    train = {"mode": "sync", "checkpoint_every": 3, "validate_every": 10**6} | train
    return write_job(folder, 8, model=model, data={"batch_size": 1, "validation": None}, train=train)


def write_job(folder, steps=40, **sections):
    """It passes one epoch, in chunks so small that it needs its loader and tokenizer from first to last."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(3):
        write_text(folder / f"train-{number}.txt", 80, number)
    write_text(folder / "valid.txt", 20, 99)
    shutil.copy(Path(__file__).with_name("recipes.py"), folder)
    job = {
        "seed": 7,
        "out": "run",
        "data": {
            "path": "train-*.txt",
            "validation": "valid.txt",
            "max_length": 48,
            "batch_size": 4,
            "buffer_size": 16,
        },
        "model": {"recipe": "recipes.py:Tiny"},
        "optimizer": {
            "name": "adamw",
            "lr": 0.01,
            "weight_decay": 0.1,
            "schedule": "cosine",
            "warmup_steps": 5,
            "decay_steps": 40,
            "min_lr_ratio": 0.1,
            "clip_norm": 0.5,
        },
        "train": {"steps": steps, "batches_per_step": 3, "threads": 1, "checkpoint_every": 10},
        "replicas": {"trainer": 1},
    }
    for name, value in sections.items():
        job[name] = {**job.get(name, {}), **value} if isinstance(value, dict) else value
    (folder / "job.toml").write_text(tomli_w.dumps(_without_none(job)))
    return folder / "job.toml"


def _without_none(table):
    return {k: _without_none(v) if isinstance(v, dict) else v for k, v in table.items() if v is not None}


def paceline(*arguments, status=0, timeout=DEADLINE_SECONDS, **options):
    """Run a command to its end, and return all that it printed."""
    try:
        result = subprocess.run(
            [*PACELINE, *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
            **options,
        )
    except subprocess.TimeoutExpired as error:
        raise AssertionError(f"{error}:\n{(error.output or b'').decode(errors='replace')}") from None
    assert result.returncode == status, result.stdout
    return result.stdout


def wait_until(condition, what, seconds=DEADLINE_SECONDS):
    """A condition that is slow to check is checked less often, which leaves the cores to the job."""
    deadline = time.monotonic() + seconds
    while True:
        began = time.monotonic()
        if result := condition():
            return result
        assert began < deadline, f"gave up waiting for {what}"
        time.sleep(min(max(0.02, 4 * (time.monotonic() - began)), 0.25))


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Results:
    def __init__(self, out):
        self.out = str(out)
        self.folder = RunFolder(self.out)

    @property
    def summary(self):
        return json.loads(self.folder.files.read("summary.json"))

    @property
    def metrics(self):
        return [json.loads(line) for line in self.folder.files.lines("metrics.jsonl") if line.endswith(b"\n")]

    @property
    def checkpoints(self):
        return [checkpoint.step for checkpoint in self.folder.checkpoints.committed()]

    def assert_equals(self, reference):
        """The same weights, and the same line for each step, once."""
        assert self.summary["state"] == "succeeded", self.summary
        assert self.summary["weights_sha256"] == reference.summary["weights_sha256"]
        assert self.summary["validation"] == reference.summary["validation"]
        untimed = [[line | {"seconds": 0} for line in each.metrics] for each in (self, reference)]
        assert untimed[0] == untimed[1]
        assert [line["step"] for line in untimed[0]] == list(range(1, self.summary["steps"] + 1))


class Run(Results):
    """`paceline run` in the background."""

    def __init__(self, job, *overrides, out=None, env=None):
        super().__init__(out or job.parent / "run")
        self._log = job.parent / f"output-{time.monotonic_ns()}.txt"
        with self._log.open("w") as log:
            command = [*PACELINE, "run", str(job), f"out={self.out}", *overrides]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (env or {}))

    @property
    def output(self):
        return self._log.read_text()

    @property
    def launch(self):
        launch = live_launch(self.folder)
        return launch if launch and launch.pid == self.process.pid else None

    @property
    def step(self):
        return launch.step if (launch := self.launch) else 0

    def members(self, service=None, state=None):
        members = launch.members if (launch := self.launch) else []
        return [each for each in members if service in (None, each.service) and state in (None, each.state)]

    def standby(self):
        """The id of the process that is ready to become a shard, if there is one."""
        lines = (self.folder.files.read("logs/params-standby.log") or b"").splitlines()
        pid = int(lines[-1].split()[1]) if lines else None
        return (
            pid
            if pid and psutil.pid_exists(pid) and pid not in [each.pid for each in self.members()]
            else None
        )

    def descendants(self):
        family = psutil.Process(self.process.pid).children(recursive=True)
        return [process for process in family if not is_template(process)]

    def until(self, condition, what):
        def check():
            has_ended, result = self.process.poll() is not None, condition()
            assert result or not has_ended, f"the run ended before {what}:\n{self.output}"
            return result

        return wait_until(check, what)

    def until_step(self, step):
        self.until(lambda: self.step >= step, f"step {step}")

    def until_ready(self, service, count):
        self.until(lambda: len(self.members(service, "ready")) == count, f"{count} of {service} were ready")

    def finish(self, status=0):
        wait_until(lambda: self.process.poll() is not None, "the run's end")
        assert self.process.returncode == status, self.output
        return self

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.process.kill()
        self.process.wait()
        if kind:
            print(self.output)


@contextmanager
def running(command, **options):
    process = subprocess.Popen([*map(str, command)], **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


class StepWatch:
    """Follows the last line of metrics.jsonl, cheaply enough to be asked every few milliseconds."""

    def __init__(self, out):
        self.path = Path(out, "metrics.jsonl")
        self.step = self.furthest = 0
        self.times = []
        """When each step was seen to finish."""

    def poll(self):
        """Returns the furthest step so far."""
        if self.path.exists():
            with self.path.open("rb") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - 1000, 0))
                lines = file.read().split(b"\n")
            step = json.loads(lines[-2])["step"] if len(lines) > 1 else 0
            self.times += [time.monotonic()] * (step - self.step)
            self.step, self.furthest = step, max(step, self.furthest)
        return self.furthest
