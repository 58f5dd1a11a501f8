"""The `paceline-trainer` command. torch is imported only once a subcommand runs."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from paceline.base.terminal import echo
from paceline.checkpoint.run_folder import open_run
from paceline.config.data import Split
from paceline.config.load import load_trainer_job
from paceline.config.train import Device
from paceline.service.command import Overwrite, new_app, run_app
from paceline.service.options import ServeOptions
from paceline.service.service import serve
from paceline_trainer.tools.trained_run import as_trained

Count = Annotated[int, Parameter(validator=validators.Number(gte=1))]

app = new_app("paceline-trainer", "Computes gradients for a job, and runs whatever else needs its model.")


@app.command(name="serve")
def serve_command(job: Path, /, *, options: ServeOptions | None = None) -> None:
    """Join a job as a trainer. It reads only `seed`, `[data]`, `[model]` and `[tables]`."""
    from paceline_trainer.service import main as run_server

    serve(
        "trainer", options or ServeOptions(), job, lambda service: run_server(service, load_trainer_job(job))
    )


@app.command
def check(job: Path, /) -> None:
    """Build the job's model and optimizer, and say how large the model is."""
    from paceline_trainer.tools.model_tools import describe_model

    echo(describe_model(load_trainer_job(job)))


@app.command
def sample(
    run: str,
    /,
    *,
    prompt: str = "",
    length: Count = 256,
    temperature: Annotated[float, Parameter(validator=validators.Number(gte=0))] = 0.8,
    seed: Annotated[int, Parameter(validator=validators.Number(gte=0, lt=2**63))] = 0,
    step: int | None = None,
    to: str | None = None,
    overwrite: Overwrite = False,
    device: Device | None = None,
) -> None:
    """Print text, or write pictures, from one of a run's checkpoints."""
    with as_trained(open_run(run)) as trained:
        from paceline_trainer.tools.model_tools import draw_sample

        asked = {"prompt": prompt, "length": length, "temperature": temperature}
        echo(draw_sample(trained, step, device, to, overwrite=overwrite, seed=seed, **asked))


@app.command(name="eval")
def evaluate(
    run: str,
    file: str | None = None,
    /,
    *,
    split: Split | None = None,
    step: int | None = None,
    batches: Count | None = None,
    device: Device | None = None,
    json: bool = False,
) -> None:
    """Print the figures of one of a run's checkpoints, on its held-out data or on a file."""
    with as_trained(open_run(run)) as trained:
        from paceline_trainer.tools.evaluate import choose_subjects, print_figures

        print_figures(trained, choose_subjects(trained, file, split, batches), step, device, as_json=json)


@app.command
def export(
    run: str, /, *, to: str | None = None, step: int | None = None, overwrite: Overwrite = False
) -> None:
    """Write a model folder from one of a run's checkpoints."""
    with as_trained(open_run(run)) as trained:
        from paceline_trainer.tools.model_tools import export_model

        echo(export_model(trained, step, to, overwrite=overwrite))


@app.command
def predict(run: str, file: str, /, *, model: str | None = None, device: Device | None = None) -> None:
    """Print a prediction for each record of a file, from a run's exported model."""
    with as_trained(open_run(run)) as trained:
        from paceline_trainer.tools.predict import print_predictions

        print_predictions(trained, file, model, device)


def main() -> None:
    run_app(app)
