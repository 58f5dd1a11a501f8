"""The one string that reaches a set of shards: their Redis URL, then `#job=ID&secret=SECRET` where needed."""

import os
from pathlib import Path
from urllib.parse import parse_qsl, urlencode

from paceline.base.errors import InputError
from paceline.bus.access import DEFAULT_JOB_ID, Access
from paceline.bus.url import SCHEMES
from paceline.checkpoint.launch_record import live_launch
from paceline.checkpoint.run_folder import RunFolder
from paceline.config.load import load_out
from paceline.storage.urls import anchor


def access_at(url: str) -> Access:
    redis_url, _, fragment = url.partition("#")
    if redis_url.partition("://")[0] not in SCHEMES:
        raise InputError("the URL should be that of the shards' Redis, such as redis://localhost:6379")
    fields = dict(parse_qsl(fragment, keep_blank_values=True))
    if fields.keys() - {"job", "secret"}:
        raise InputError("after its '#', the URL may have only job=ID and secret=SECRET, joined by '&'")
    secret = fields.get("secret", os.environ.get("PACELINE_SECRET"))
    return Access(redis_url, fields.get("job") or DEFAULT_JOB_ID, secret or None)


def url_of(access: Access) -> str:
    return f"{access.redis_url}#{urlencode({'job': access.job_id, 'secret': access.secret or ''})}"


def access_of_job(job: str) -> Access:
    """From a job file or a run folder."""
    out = load_out(job) if job.endswith(".toml") else anchor(job, Path())
    if not (launch := live_launch(RunFolder(out))):
        raise InputError(
            f"no `paceline run` is running {out}. Start it, or read its checkpoint with "
            "`paceline export --tables`. A job that was started by hand is reached by its Redis URL."
        )
    return launch.access()
