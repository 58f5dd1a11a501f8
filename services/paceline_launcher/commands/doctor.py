"""`paceline doctor`. This module loads with every command, so the checks are in others."""

from pathlib import Path

from paceline.base.errors import InputError
from paceline.base.terminal import echo


def doctor(job: Path | None = None, /, *, on: str = "local", job_id: str | None = None) -> int:
    """Check Redis, the network, shared memory, the GPU and a back end, and say how to mend each.

    Parameters
    ----------
    job
        A job file, for its device and its launch settings, and for its shards if it is running here.
    on
        The back end: local, docker, kubernetes, slurm or dlc.
    job_id
        With PACELINE_REDIS_URL, the job whose shards this machine should reach.
    """
    from paceline_launcher.doctor.checks import examine

    has_failed = False
    for subject, finding in examine(job, on, job_id):
        text = finding.text.replace("\n", "\n" + " " * 24)
        echo(f"{finding.verdict:<9}{subject:<15}{text}", flush=True)
        has_failed |= finding.verdict == "failed"
    return InputError.exit_status if has_failed else 0
