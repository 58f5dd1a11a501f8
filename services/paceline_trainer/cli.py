"""The `paceline-trainer` command. torch is imported only once a subcommand runs."""

import json
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from paceline.base.terminal import echo
from paceline.checkpoint.run_folder import open_run
from paceline.config.job import ScriptJob
from paceline.config.load import asks_for_fsdp, load_any_job, load_trainer_job, names_script
from paceline.launch.model_commands.cli_flags import model_commands
from paceline.launch.service_commands import ERROR_FILE_FLAG, override
from paceline.launch.supervision.error_file import writing_error_file
from paceline.model.trained_run import as_trained
from paceline.service.command import new_app, run_app
from paceline.service.garbage_collection import begin_imports
from paceline.service.options import ServeOptions
from paceline.service.service import serve

app = new_app("paceline-trainer", "Computes gradients for a job, and runs whatever else needs its model.")
ErrorFile = Annotated[Path | None, Parameter(name=ERROR_FILE_FLAG, show=False)]


@app.command(name="serve")
def serve_command(job: Path, /, *, options: ServeOptions | None = None) -> None:
    """Join a job as a trainer. The coordinator tells it the optimizer and the length."""
    if names_script(job) and isinstance(script_job := load_any_job(job), ScriptJob):
        from paceline_trainer.script.runner import serve_script

        serve_script(script_job, options or ServeOptions(), job)
        return
    begin_imports()
    from paceline_trainer.service import main as run_server

    serve(
        "trainer",
        options or ServeOptions(),
        job,
        lambda service: run_server(service, load_trainer_job(job), asks_for_fsdp(job)),
    )


@app.command(name="script-settings", show=False)
def script_settings_command(script: Path, /, *overrides: str, error_file: ErrorFile = None) -> None:
    """Print, as a JSON list of KEY=VALUE, the settings of a script that its launcher must know."""
    from paceline_trainer.script.runner import script_settings

    with writing_error_file(error_file):
        job = load_any_job(script, overrides)
        assert isinstance(job, ScriptJob)
        job = script_settings(job)
    echo(json.dumps([override("out", job.out), f"train.batches_per_step={job.train.batches_per_step}"]))


@app.command
def check(job: Path, /, *, error_file: ErrorFile = None) -> None:
    """Build the job's model and optimizer, and say how large the model is."""
    from paceline_trainer.script.runner import script_settings
    from paceline_trainer.tools.model_tools import describe_model

    with writing_error_file(error_file):
        if names_script(job) and isinstance(script_job := load_any_job(job), ScriptJob):
            count = script_settings(script_job).train.batches_per_step
            echo(f"{Path(script_job.script).name}, with {count} batches a step")
        else:
            echo(describe_model(load_trainer_job(job), asks_for_fsdp(job)))


@app.command(show=False)
def replay(run: str, saved: str, /, *, step: int, error_file: ErrorFile = None) -> None:
    """Print a step's batches as a line of JSON. The run folder `saved` has the checkpoint before it."""
    from paceline_trainer.tools.replay import replay_step

    with writing_error_file(error_file), as_trained(open_run(run)) as trained:
        echo(json.dumps(replay_step(trained, open_run(saved), step)))


def _run_model_command(name: str, run: str, file: str | None = None, **options: Any) -> int:
    with as_trained(open_run(run)) as trained:
        if name == "eval":
            from paceline_trainer.tools.evaluate import choose_subjects, print_figures

            subjects = choose_subjects(trained, file, options["split"], options["batches"])
            print_figures(trained, subjects, options["step"], options["device"], as_json=options["json"])
        elif name == "predict":
            from paceline_trainer.tools.predict import print_predictions

            print_predictions(trained, str(file), options["model"], options["device"])
        else:
            from paceline_trainer.tools.model_tools import draw_sample, export_model

            echo(draw_sample(trained, **options) if name == "sample" else export_model(trained, **options))
    return 0


for command in model_commands(_run_model_command):
    app.command(command)


def main() -> None:
    run_app(app)
