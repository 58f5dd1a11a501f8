"""Run folders as finished jobs leave them, without the jobs."""

import math
import random
import subprocess
from contextlib import contextmanager

import orjson

from paceline.checkpoint.run_folder import RunFolder, Summary
from tests.system.harness import PACELINE, running


def line_of(step, loss=None, **more):
    loss = 1 + 4 * math.exp(-step / 300) + random.Random(step).random() / 10 if loss is None else loss
    totals = {"epoch": 0, "batches": 4 * step, "tokens": 1000 * step, "seconds": step / 4}
    return {"step": step, "loss": loss, "gradient_norm": 1 / loss, "lr": 1e-3, **totals, **more}


def dump(lines):
    return b"".join(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE) for line in lines)


def write_run(path, lines, **summary):
    folder = RunFolder(str(path))
    folder.files.write("metrics.jsonl", dump(lines), durable=False)
    folder.generations.claim(1, Summary(state="stopped"))
    folder.write_summary(
        Summary(state="succeeded", steps=lines[-1]["step"], loss=lines[-1]["loss"], **summary)
    )
    return folder


@contextmanager
def viewer(*arguments):
    """`paceline dashboard`, and the link that it prints."""
    command = [*PACELINE, "dashboard", *arguments]
    with running(command, stdout=subprocess.PIPE, text=True) as process, process.stdout:
        yield process.stdout.readline().removeprefix("dashboard: ").strip()
