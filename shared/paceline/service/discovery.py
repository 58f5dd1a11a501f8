"""How a service finds the job that it should join."""

import os
from pathlib import Path

from paceline.bus.access import Access
from paceline.checkpoint.launch_record import live_launch
from paceline.checkpoint.run_folder import RunFolder
from paceline.config.load import load_out


def find_access(job_id: str | None, job_file: Path | None) -> Access:
    """From the environment. Without one, from the `paceline run` that is running the same job file."""
    is_told = job_id or os.environ.get("PACELINE_REDIS_URL")
    launch = live_launch(RunFolder(load_out(job_file))) if job_file and not is_told else None
    return launch.access() if launch else Access.from_environment(job_id)
