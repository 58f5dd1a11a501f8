"""`paceline track`: sends a run's metrics to its trackers, after the fact."""

from paceline.base.errors import InputError, JobError
from paceline.base.terminal import echo
from paceline.checkpoint.run_folder import open_run
from paceline.config.watch_section import WatchConfig
from paceline.dashboard.trackers.following import TrackerFeed, wanted_trackers
from paceline.launch.run import Run


def track(run: str, /, *, wandb: str | None = None, mlflow: str | None = None) -> None:
    """
    Args:
        wandb: A project of Weights & Biases. With neither option, the job's [watch] says where to send them.
        mlflow: An experiment of MLflow.
    """
    folder, status = open_run(run), Run(run).status()
    if not status.has_ended:
        raise InputError(f"{run} is still running; wait for its end, or stop it")
    job = folder.read_any_job()
    watch = WatchConfig(wandb=wandb, mlflow=mlflow) if wandb or mlflow or not job else job.watch
    if not (wanted := wanted_trackers(watch)):
        raise InputError("the job names no tracker; give --wandb PROJECT or --mlflow EXPERIMENT")
    for name, project in wanted.items():
        try:
            TrackerFeed(folder, name, project).catch_up(status.state)
        except Exception as error:  # Their clients raise errors of every class.
            raise JobError(f"cannot send to {name}: {error}") from None
        echo(f"{name} has the steps of {run}, in {project}")
