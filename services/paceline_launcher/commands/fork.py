"""`paceline fork`: a new run that equals another up to a step, and then goes its own way."""

from collections.abc import Sequence
from pathlib import Path

from paceline.base.errors import InputError
from paceline.base.scratch_folder import scratch_folder
from paceline.base.terminal import echo
from paceline.checkpoint.run_folder import JOB, RunFolder
from paceline.config.job import AnyJob, Job
from paceline.config.load import dump_job, load_any_job
from paceline.config.resolve import check_length, check_skipped, resolve, result_settings
from paceline.launch.rerun import PastRun, at_step, copy_run
from paceline.storage.urls import anchor
from paceline_launcher.commands.run_local import run_job


def fork(run: str, /, *overrides: str, step: int, out: str) -> int:
    """
    Args:
        overrides: KEY=VALUE settings of the new run: the optimizer's, the length, or train.skip_batches.
        step: The last step that the two runs share. It needs no checkpoint.
        out: The new run's folder.
    """
    past, target = PastRun.open(run), RunFolder(anchor(out, Path()))
    if not 0 <= step <= len(past.lines):
        raise InputError(f"{run} has made {len(past.lines)} steps, so it has no step {step}")
    if target.files.names(""):
        raise InputError(f"{target.location} is not empty; choose another --out")
    job = _overridden(past, overrides)
    line = past.lines[step - 1] if step else {"batches": 0, "epoch": 0}
    check_skipped(past.job.train, job.train, line["batches"])
    check_length(job.train, step, line["epoch"])
    with at_step(past, step) as source:
        copy_run(past, source, source.choose_checkpoint(step) if step else None, target, job)
    echo(f"forked {run} after step {step}; `paceline run {target.files.url(JOB)}` resumes the new run")
    with scratch_folder() as scratch:  # The run folder may be at a URL.
        (scratch / JOB).write_bytes(target.files.read(JOB) or b"")
        return run_job(scratch / JOB, ())


def _overridden(past: PastRun, overrides: Sequence[str]) -> AnyJob:
    with scratch_folder() as scratch:
        (scratch / JOB).write_text(dump_job(past.job), encoding="utf-8")
        job = load_any_job(scratch / JOB, overrides)
    old, new = result_settings(past.job), result_settings(job)
    for key in sorted(key for key in {*old, *new} if old.get(key) != new.get(key)):
        if key.endswith(".name") or not key.startswith(("optimizer.", "arguments")):
            raise InputError(f"a fork cannot change {key}, since it goes on with the run's data and state")
    return resolve(job) if isinstance(job, Job) else job
