"""The `[watch]` section: how a run is shown. None of it alters the result."""

from paceline.config.section import Section


class WatchConfig(Section):
    dashboard: str = "127.0.0.1"
    """HOST or HOST:PORT, for `paceline run` on this machine."""
    tensorboard: bool = False
    wandb: str | None = None
    """A project of Weights & Biases."""
    mlflow: str | None = None
    """An experiment of MLflow."""
