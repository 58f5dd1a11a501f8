"""Finds a script's own settings, by running it as far as its `Training`."""

import json
from collections.abc import Sequence
from pathlib import Path

from paceline.config.load import load_any_job
from paceline.launch.supervision.subcommand import run_subcommand


def with_script_settings(path: Path, overrides: Sequence[str]) -> Sequence[str]:
    """The overrides, after those that say where the script keeps its run, unless they name an `out`."""
    if path.suffix != ".py" or any(str(each).partition("=")[0].strip() == "out" for each in overrides):
        return overrides
    load_any_job(path, overrides)  # Its mistakes need no torch.
    return [*json.loads(run_subcommand("trainer", "script-settings", "--", path, *overrides)), *overrides]
