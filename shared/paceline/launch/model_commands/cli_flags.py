"""The flags and the help of `sample`, `eval`, `export` and `predict`. It loads with every command."""

from collections.abc import Callable
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from paceline.service.command import Overwrite

Count = Annotated[int, Parameter(validator=validators.Number(gte=1))]
StepOption = Annotated[
    int | None,
    Parameter(help="A kept checkpoint's step. By default the best, under train.keep_best, or the newest."),
]
Device = Annotated[
    Literal["auto", "cpu", "cuda", "mps"] | None, Parameter(help="In place of the job's train.device.")
]


def model_commands(execute: Callable[..., int]) -> list[Callable[..., int]]:
    """Each command calls `execute` with its own name and its arguments, and returns that exit status."""

    def sample(
        run: str,
        /,
        *,
        prompt: str = "",
        length: Count = 256,
        temperature: Annotated[float, Parameter(validator=validators.Number(gte=0))] = 0.8,
        seed: Annotated[int, Parameter(validator=validators.Number(gte=0, lt=2**63))] = 0,
        step: StepOption = None,
        to: str | None = None,
        overwrite: Overwrite = False,
        device: Device = None,
    ) -> int:
        """Print text, or write a sheet of pictures, from one of a run's checkpoints.

        Args:
            prompt: The text to continue. After training on conversations, the user's message.
            length: How many tokens to add, or pictures to make.
            temperature: Lower is safer, and higher more varied. 0 always takes the likeliest token.
            to: The file to write. By default text is printed, and pictures go to RUN/samples/.
        """
        sampling = {"prompt": prompt, "length": length, "temperature": temperature, "seed": seed}
        return execute("sample", run, step=step, to=to, overwrite=overwrite, device=device, **sampling)

    def eval_(
        run: str,
        file: str | None = None,
        /,
        *,
        split: Literal["train", "validation", "test"] | None = None,
        step: StepOption = None,
        batches: Count | None = None,
        device: Device = None,
        json: bool = False,
    ) -> int:
        """Print a checkpoint's loss and other figures, by default on the job's validation and test data.

        Args:
            file: Other records, like those that the run trained on: a file, folder, glob or URL.
            split: Only this part of the job's data.
            batches: The most batches to take. By default all, or of a split train.validation_batches if the
                job sets it.
            json: Print one JSON object.
        """
        return execute("eval", run, file, split=split, step=step, batches=batches, device=device, json=json)

    def export(
        run: str,
        /,
        *,
        to: str | None = None,
        step: StepOption = None,
        tables: bool = False,
        values: bool = False,
        since: str | None = None,
        overwrite: Overwrite = False,
    ) -> int:
        """Write a model folder from one of a run's checkpoints.

        Args:
            to: The folder to write. By default, RUN/exports/step-N.
            tables: Write only the sparse tables.
            values: Write the tables, and beside each a file with the column and the value of every row.
            since: An earlier run's folder. Write only what the tables have gained, changed or lost since its
                end.
        """
        if not (tables or since or values):
            return execute("export", run, to=to, step=step, overwrite=overwrite)
        from paceline.launch.model_commands.export_tables import export_tables

        export_tables(run, to, step, since, overwrite, values=values)
        return 0

    def predict(
        run: str,
        file: Annotated[str, Parameter(allow_leading_hyphen=True)] = "-",
        /,
        *,
        model: str | None = None,
        device: Device = None,
    ) -> int:
        """Print a prediction for each record of a file, a line each and in order. It needs no running job.

        Args:
            file: Records like those that the run trained on. They need no label. With -, standard input.
            model: An exported model's folder. By default, RUN/model.
        """
        return execute("predict", run, file, model=model, device=device)

    return [sample, eval_, export, predict]
