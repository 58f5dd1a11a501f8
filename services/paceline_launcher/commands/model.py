"""The subcommands that start a job file, or use a run's model."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from paceline.service.command import Overwrite

Step = Annotated[int | None, Parameter(help="A kept checkpoint's step. By default, the newest.")]
Device = Annotated[
    Literal["auto", "cpu", "cuda", "mps"] | None, Parameter(help="In place of the job's train.device.")
]


def init(kind: Literal["lm", "ctr", "gan", "custom"] = "lm", /, *, folder: Path = Path()) -> None:
    """Write a commented job file, and for `custom` a recipe beside it."""
    from paceline_launcher.commands.init import write_job

    write_job(kind, folder)


def sample(
    run: str,
    /,
    *,
    prompt: str = "",
    length: int = 256,
    temperature: float = 0.8,
    seed: int = 0,
    step: Step = None,
    to: str | None = None,
    overwrite: Overwrite = False,
    device: Device = None,
) -> int:
    """Print text, or write a sheet of pictures, from one of a run's checkpoints.

    Parameters
    ----------
    prompt
        The text to continue. After training on conversations, the user's message.
    length
        How many tokens to add, or pictures to make.
    temperature
        Lower is safer, and higher more varied. 0 always takes the likeliest token.
    to
        The file to write. By default text is printed, and pictures go to RUN/samples/.
    """
    from paceline_launcher.commands.trainer_tools import run_trainer_tool

    asked = {"prompt": prompt, "length": length, "temperature": temperature, "seed": seed}
    return run_trainer_tool("sample", run, step=step, to=to, overwrite=overwrite, device=device, **asked)


def eval_(
    run: str,
    file: str | None = None,
    /,
    *,
    split: Literal["train", "validation", "test"] | None = None,
    step: Step = None,
    batches: int | None = None,
    device: Device = None,
    json: bool = False,
) -> int:
    """Print a checkpoint's loss and other figures, by default on the job's validation and test data.

    Parameters
    ----------
    file
        Other records, like those that the run trained on: a file, folder, glob or URL.
    split
        Only this part of the job's data.
    batches
        The most batches to take. By default all, or of a split train.validation_batches if the job sets it.
    json
        Print one JSON object.
    """
    from paceline_launcher.commands.trainer_tools import run_trainer_tool

    targets = [run] if file is None else [run, file]
    return run_trainer_tool(
        "eval", *targets, split=split, step=step, batches=batches, device=device, json=json
    )


def export(
    run: str,
    /,
    *,
    to: str | None = None,
    step: Step = None,
    tables: bool = False,
    since: str | None = None,
    overwrite: Overwrite = False,
) -> int:
    """Write a model folder from one of a run's checkpoints.

    Parameters
    ----------
    to
        The folder to write. By default, RUN/exports/step-N.
    tables
        Write only the sparse tables.
    since
        An earlier run's folder. Write only what the tables have gained, changed or lost since its end.
    """
    from paceline_launcher.commands.export_tables import export_tables
    from paceline_launcher.commands.trainer_tools import run_trainer_tool

    if tables or since:
        export_tables(run, to, step, since, overwrite)
        return 0
    return run_trainer_tool("export", run, to=to, step=step, overwrite=overwrite)


def predict(run: str, file: str, /, *, model: str | None = None, device: Device = None) -> int:
    """Print a prediction for each record of a file, a line each and in order. It needs no running job.

    Parameters
    ----------
    file
        Records like those that the run trained on. They need no label.
    model
        An exported model's folder. By default, RUN/model.
    """
    from paceline_launcher.commands.trainer_tools import run_trainer_tool

    return run_trainer_tool("predict", run, file, model=model, device=device)


COMMANDS = (init, sample, eval_, export, predict)
