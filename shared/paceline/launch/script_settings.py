"""Finds a script's own settings, by running it as far as its `Training`."""

import json
from collections.abc import Sequence
from pathlib import Path

from paceline.config.load import load_any_job
from paceline.launch.supervision.subcommand import run_subcommand


def with_script_settings(path: str | Path, overrides: Sequence[str]) -> Sequence[str]:
    """The overrides, after those that say where the script keeps its run, unless they name an `out`."""
    names_out = any(str(each).partition("=")[0].strip() == "out" for each in overrides)
    if Path(path).suffix != ".py" or names_out:
        return overrides
    load_any_job(path, overrides)  # Its mistakes need no torch.
    return [*json.loads(run_subcommand("trainer", "script-settings", "--", path, *overrides)), *overrides]
