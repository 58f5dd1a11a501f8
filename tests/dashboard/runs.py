"""Run folders as jobs leave them, without the jobs, and servers of their pages."""

import asyncio
import math
import random
import subprocess
import threading
from contextlib import contextmanager

import orjson
from aiohttp import web

from paceline.checkpoint.launch_record import Launch
from paceline.checkpoint.run_folder import OVERVIEW, RunFolder, Summary
from paceline.checkpoint.store import CheckpointId, Manifest
from paceline.checkpoint.submission_record import Submission, newest_number
from paceline.config.job import Job
from paceline.config.launch import LaunchConfig
from paceline.dashboard.overview import Overview
from paceline.dashboard.run_view import RunView
from paceline.dashboard.web_app import DashboardApp
from paceline.wire.messages.shards import Position
from tests.protocol.simulated_job import pinned_run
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


def pin(folder, **sections):
    job = {"out": folder.location, "data": {"path": "a"}, "model": {"recipe": "lm"}, "train": {"steps": 100}}
    folder.pin(Job.parse(job | sections), pinned_run("sync", 1, 1).pins)
    return folder


def write_launch(folder, job_id="job", **fields):
    """Its holder is the test's own process, so it is live unless its state is an ending."""
    fields = {"state": "running", "private_folder": folder.location, "batches_per_step": 1} | fields
    folder.launches.claim(folder.launches.newest() + 1, Launch.of_this_process(job_id=job_id, **fields))
    folder.reopen()


def write_overview(folder, **fields):
    folder.files.write(OVERVIEW, Overview(**{"state": "running", "mode": "sync"} | fields).dump())


def write_checkpoint(folder, step):
    checkpoint = CheckpointId(step, 1)
    folder.files.write(f"{checkpoint.name}/shard-0.bin", b"")
    manifest = Manifest(position=Position(step=step), optimizer="sgd", tensors=(), files=())
    folder.checkpoints.commit(checkpoint, manifest)


def write_submission(folder, **fields):
    number = newest_number(folder) + 1
    submission = Submission.of_this_process(
        number=number,
        on="slurm",
        name=f"job-{number}",
        config=LaunchConfig(),
        files=folder.location,
        launches_before=folder.launches.newest(),
        is_submitting=False,
        **fields,
    )
    submission.claim(folder)
    return submission


@contextmanager
def served_page(folder, **options):
    """The link to a page such as a coordinator serves, and the names of the actions that it has taken."""
    taken, app, loop = [], web.Application(), asyncio.new_event_loop()

    def action(name):
        async def take(_):
            taken.append(name)

        return take

    async def start():
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()

    actions = {name: action(name) for name in ("checkpoint", "scale", "stop")}
    DashboardApp([RunView(folder)], "127.0.0.1", "right", actions, **options).add_to(app)
    runner = web.AppRunner(app, shutdown_timeout=0.1, handler_cancellation=True)
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        asyncio.run_coroutine_threadsafe(start(), loop).result()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/?token=right", taken
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def viewer(*arguments):
    """`paceline dashboard`, and the link that it prints."""
    command = [*PACELINE, "dashboard", *arguments]
    with running(command, stdout=subprocess.PIPE, text=True) as process, process.stdout:
        yield process.stdout.readline().removeprefix("dashboard: ").strip()
