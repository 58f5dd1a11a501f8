"""`paceline run` on this machine: from a job file to processes, and back to an exit status."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from paceline.base.address import Address
from paceline.base.digest import digest
from paceline.base.errors import error_for
from paceline.base.terminal import echo
from paceline.checkpoint.run_folder import MODEL, RunFolder, Summary
from paceline.checkpoint.start_refusals import FINISHED, finished_already
from paceline.config.job import Job
from paceline.config.load import dump_job, load_job
from paceline.launch.job_bundle import Bundle
from paceline.launch.join_info import REDIS_URL, SECRET, JoinInfo, port_for
from paceline.launch.secret import forget_secret, secret_file, secret_for
from paceline.launch.submit import blaming_out, refuse_if_submitted
from paceline.model.metrics import spell_figure
from paceline.service.resume import follow_moves
from paceline_launcher.commands.trainer_tools import run_trainer_tool
from paceline_launcher.display import duration
from paceline_launcher.head import Opening, lead
from paceline_launcher.preflight import check_job
from paceline_launcher.processes import JOB_FILE
from paceline_launcher.restart_policy import listed


def run(path: Path, overrides: Sequence[str], listen: str | None = None) -> int:
    job, folder = _checked(path, overrides)
    if summary := finished_already(job, folder):
        _note_moves(job, folder)
        echo(FINISHED)
        return conclude(summary, folder, None)
    opening = None
    if listen:
        invite = invite_to(job.out, listen)
        host, secret = Address.parse(listen).host, secret_for(invite.job_id)
        opening = Opening(invite, host, Bundle.of(job), secret, welcome(invite))
    summary, signal = lead(job, folder, opening)
    if opening and summary.state == "succeeded":
        forget_secret(opening.invite.job_id)
    return conclude(summary, folder, signal)


def rehearse(path: Path, overrides: Sequence[str]) -> int:
    job, _ = _checked(path, overrides)
    with tempfile.TemporaryDirectory() as name:
        Path(name, JOB_FILE).write_text(dump_job(job), encoding="utf-8")
        echo(f"{dump_job(job)}\n# would start {listed(job.replica_counts())}, to train:\n# ", end="")
        return run_trainer_tool("check", Path(name, JOB_FILE))


def invite_to(out: str, listen: str) -> JoinInfo:
    """The same at every launch, so that those who have joined find the next one."""
    job_id, address = f"run-{digest(out)[:12]}", Address.parse(listen)
    return JoinInfo(Address(address.host, address.port or port_for(job_id)).advertised(None), job_id)


def welcome(invite: JoinInfo) -> str:
    names = f"{SECRET} and {REDIS_URL}" if os.environ.get(REDIS_URL) else SECRET
    secret = "as here" if os.environ.get(SECRET) else f"(the secret is in {secret_file(invite.job_id)})"
    return f"to add a machine, set {names} there {secret}, and run:\n    paceline join {invite}"


def conclude(summary: Summary, folder: RunFolder, signal: int | None) -> int:
    if summary.state == "failed":
        raise error_for(summary.exit_status, summary.error or "the job failed")
    if summary.bottleneck:
        echo(summary.bottleneck)
    if summary.state == "stopped":
        echo(f"stopped at step {summary.steps}; run the same command to resume")
        return 128 + signal if signal else 0
    figures = {
        **({} if summary.loss is None else {"loss": summary.loss}),
        **{f"validation {name}": value for name, value in (summary.validation or {}).items()},
        **{f"test {name}": value for name, value in (summary.test or {}).items()},
    }
    shown = "".join(f", {name} {spell_figure(value)}" for name, value in figures.items())
    echo(f"finished {summary.steps} steps in {duration(summary.seconds)}{shown}")
    if summary.skipped_records:
        echo(f"bad records skipped: {summary.skipped_records:,}; summary.json names the first")
    echo(f"model: {folder.files.url(MODEL)}\nweights sha256: {summary.weights_sha256}")
    return 0


def _note_moves(job: Job, folder: RunFolder) -> None:
    """So that `eval` finds the data of a finished run where this job has found it."""
    if (pins := folder.read_pins()) and (before := folder.read_job(pins)):
        moved, pins = follow_moves(before, pins, job)
        if (moved := moved.model_copy(update={"out": job.out})) != before:
            with suppress(OSError):  # It may be read-only.
                folder.pin(moved, pins)


def _checked(path: Path, overrides: Sequence[str]) -> tuple[Job, RunFolder]:
    job = load_job(path, overrides)
    with blaming_out(job.out):
        folder = RunFolder(job.out)
        refuse_if_submitted(folder)
        return check_job(job, folder), folder
