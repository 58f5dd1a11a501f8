"""`paceline sweep`: runs a job once for each combination of settings, and compares the results."""

import re
import sys
from itertools import product
from pathlib import Path
from urllib.parse import quote

from rich.console import Console
from rich.table import Table

from paceline.base.digest import digest
from paceline.base.errors import InputError, PacelineError
from paceline.base.terminal import echo, printable
from paceline.checkpoint.run_folder import RunFolder, Summary
from paceline.config.load import load_any_job
from paceline.launch.run import Run
from paceline.launch.scheduling.job_request import JobRequest
from paceline.launch.service_commands import override
from paceline.model.metrics import spell_figure
from paceline_launcher.commands.run import run

_LONGEST_NAME = 200
_PIECE = re.compile(r""""(?:\\.|[^"\\])*"|'[^']*'|.""", re.DOTALL)

Choice = tuple[tuple[str, str], ...]
"""A value for each key that has several."""


def sweep(job: Path, /, *settings: str, on: str = "local") -> int:
    """
    Args:
        settings: KEY=A,B with the values to try, or KEY=VALUE for all runs. Each run gets a folder in `out`.
        on: Where to run them, one after another: local, docker, kubernetes, slurm or dlc.
    """
    values = {key.strip(): _split(text) for key, _, text in (each.partition("=") for each in settings)}
    axes = {key: each for key, each in values.items() if len(each) > 1}
    if not axes or "out" in axes or len(values) < len(settings):
        raise InputError("name each key once, and give several values to some, as in optimizer.lr=1e-3,3e-4")
    fixed = [each for each in settings if each.partition("=")[0].strip() not in axes]
    choices = [tuple(zip(axes, each, strict=True)) for each in product(*axes.values())]
    overrides = {choice: [*fixed, *map("=".join, choice)] for choice in choices}
    folders = {choice: f"{load_any_job(job, each).out}/{_name(choice)}" for choice, each in overrides.items()}
    summaries, status = {}, 0
    for number, (choice, out) in enumerate(folders.items(), 1):
        echo(f"run {number} of {len(folders)}: {out}", flush=True)
        try:
            own = [*overrides[choice], override("out", out)]
            status = run(str(job), *own, on=on) or status
            summaries[choice] = RunFolder(out).read_summary() or _ending(job, own, on)
        except PacelineError as error:
            echo(f"error: {error}", file=sys.stderr)
            summaries[choice], status = Summary(state="failed"), error.exit_status
        if summaries[choice].state == "stopped":
            break
    _print_table(list(axes), summaries)
    return status


def _ending(job: Path, overrides: list[str], on: str) -> Summary:
    """Of a run with no summary here, as when only the cluster has its folder."""
    has_succeeded = (
        on != "local" and Run(JobRequest(job, overrides, on).folder.location).status().state == "succeeded"
    )
    return Summary(state="succeeded" if has_succeeded else "stopped")


def _split(text: str) -> list[str]:
    """At the commas outside of brackets and quotes."""
    values, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    return list(dict.fromkeys(each.strip() for each in values))


def _name(choice: Choice) -> str:
    name = "+".join(quote(f"{key}={value}", safe="=") for key, value in choice)
    return name if len(name) <= _LONGEST_NAME and "%" not in name else _shortened(name)


def _shortened(name: str) -> str:
    return f"{re.sub('%..', '_', name)[:_LONGEST_NAME]}-{digest(name)[:8]}"


def _print_table(keys: list[str], summaries: dict[Choice, Summary]) -> None:
    figures = list(dict.fromkeys(name for each in summaries.values() for name in each.validation or ()))
    headings = [*keys, "state", "steps", "loss", *(f"validation {name}" for name in figures)]
    table = Table(*map(printable, headings), box=None, pad_edge=False)
    for choice, summary in summaries.items():
        results = [summary.loss, *((summary.validation or {}).get(name) for name in figures)]
        cells = [
            *(value for _, value in choice),
            summary.state,
            str(summary.steps),
            *map(spell_figure, results),
        ]
        table.add_row(*map(printable, cells))
    Console(markup=False, highlight=False, width=10_000).print(table)
