"""The secret of a job that spans machines: the user's own, or a random one in a file that only they read.

It is kept so that a head that starts again has the same one, and the machines that joined it can rejoin.
"""

import os
import secrets
from pathlib import Path

from paceline.base.errors import InputError
from paceline.launch.nodes.join_info import SECRET
from paceline.launch.redis_binary import cache_folder


def secret_file(job_id: str) -> Path:
    return cache_folder() / "secrets" / job_id


def known_secret(job_id: str) -> str | None:
    path = secret_file(job_id)
    return os.environ.get(SECRET) or (path.read_text().strip() if path.is_file() else None)


def secret_for(job_id: str) -> str:
    if known := known_secret(job_id):
        return known
    path, secret = secret_file(job_id), secrets.token_hex(32)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        path.write_text(secret)
    except OSError as error:
        raise InputError(f"cannot keep a secret in {path}: {error.strerror}. Set {SECRET}.") from None
    return secret


def forget_secret(job_id: str) -> None:
    if secret_file(job_id).is_file():
        secret_file(job_id).unlink(missing_ok=True)
