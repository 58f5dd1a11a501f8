"""`paceline replay`: a step's batches, with their losses, their gradients' norms and their records."""

from json import dumps, loads

from paceline.base.errors import InputError
from paceline.base.terminal import echo
from paceline.base.values import Json
from paceline.checkpoint.run_folder import REPLAY
from paceline.config.job import ScriptJob
from paceline.data.provenance import describe_record
from paceline.launch.rerun import PastRun, at_step, rerun_steps
from paceline.launch.supervision.subcommand import run_subcommand


def replay(run: str, /, *urls: str, step: int, json: bool = False) -> None:
    """
    Args:
        urls: Those of its URLs that hold a secret, as in data.path=URL.
        step: Any that the run has made, or the next, at which it may have failed. It needs no checkpoint.
        json: Print one JSON object.
    """
    past = PastRun.open(run, urls)
    if not 1 <= step <= len(past.lines) + 1:
        raise InputError(f"{run} has made {len(past.lines)} steps; choose one from 1 to the next")
    if not past.job.train.has_common_weights:
        raise InputError(
            f"in {past.job.train.mode} mode, a step's batches do not start from the same weights"
        )
    batches = _batches_of(past, step)
    if json:
        echo(dumps({"step": step, "batches": batches}))
        return
    for batch in batches:
        values = {name.replace("_", " "): batch[name] for name in ("loss", "gradient_norm") if name in batch}
        figures = ", ".join(
            f"{name} {'not finite' if each is None else f'{each:.6g}'}" for name, each in values.items()
        )
        echo(f"batch {batch['number']}: {figures if batch['weight'] else 'it counts for nothing'}")
        for record in batch["records"]:
            echo(f"    {describe_record(record)}")


def _batches_of(past: PastRun, step: int) -> list[Json]:
    if isinstance(past.job, ScriptJob):
        with rerun_steps(past, past.checkpoint_before(step - 1), step) as folder:
            return list(loads(folder.files.read(REPLAY) or b"[]"))
    with at_step(past, step - 1) as folder:
        printed = run_subcommand(
            "trainer", "replay", f"--step={step}", "--", past.folder.location, folder.location
        )
    return list(loads(printed.splitlines()[-1]))
