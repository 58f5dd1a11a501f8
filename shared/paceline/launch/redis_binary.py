"""Finds a Redis or Valkey server, and installs conda-forge's build if the machine has none.

`python -m paceline.launch.redis_binary` does only that, and prints the path.
"""

import fcntl
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from paceline.base.errors import InputError
from paceline.base.terminal import echo

OLDEST_MAJOR_VERSION = 7
_INSTALLERS = ("micromamba", "mamba", "conda")
_INSTALL_SECONDS = 900
_MISSING = f"This machine has no redis-server {OLDEST_MAJOR_VERSION} or newer, and no valkey-server"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paceline"


def check_server() -> None:
    """Raise an InputError unless a job would have a server. It installs nothing."""
    if not (os.environ.get("PACELINE_REDIS_URL") or _present_server()):
        _installer()


def find_server() -> Path:
    if present := _present_server():
        return present
    installed, installer = _own_server(), _installer()
    prefix = installed.parents[1]
    echo(f"{_MISSING}. Installing conda-forge's build into {prefix} …", file=sys.stderr, flush=True)
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        lock = prefix.with_suffix(".lock").open("w")
    except OSError as error:
        raise InputError(
            f"cannot write to {prefix.parent}: {error.strerror}. "
            f"XDG_CACHE_HOME names another place. {_advice()}"
        ) from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        output = "" if _is_usable(installed) else _install(installer, prefix)
    if not _is_usable(installed):
        raise InputError(
            f"{_MISSING}, and {Path(installer).name} could not install one:\n{output}\n{_advice()}"
        )
    return installed


def _own_server() -> Path:
    return cache_folder() / "redis" / "bin" / "redis-server"


def _present_server() -> Path | None:
    candidates = (shutil.which("redis-server"), shutil.which("valkey-server"), _own_server())
    return next((Path(each) for each in candidates if each and _is_usable(Path(each))), None)


def _installer() -> str:
    if installer := next(filter(None, map(shutil.which, _INSTALLERS)), None):
        return installer
    raise InputError(
        f"{_MISSING}. {_advice()}\n"
        "If that version is too old, install micromamba, with which Paceline gets a server by itself."
    )


def _is_usable(binary: Path) -> bool:
    try:
        banner = subprocess.run([binary, "--version"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    version = re.search(r"v=(\d+)\.", banner)
    return version is not None and int(version[1]) >= OLDEST_MAJOR_VERSION


def _install(installer: str, prefix: Path) -> str:
    """Returns the end of the installer's output."""
    shutil.rmtree(prefix, ignore_errors=True)
    command = [installer, "create", "--yes", "--quiet", "--prefix", str(prefix), "--override-channels"]
    command += ["--channel", "conda-forge", f"redis-server>={OLDEST_MAJOR_VERSION}"]
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_INSTALL_SECONDS
        )
    except subprocess.TimeoutExpired as error:
        return str(error)
    return (result.stdout + result.stderr).strip()[-1000:]


def _advice() -> str:
    if sys.platform == "darwin":
        command = "brew install redis"
    elif shutil.which("dnf"):
        command = "sudo dnf install valkey"
    else:
        command = "sudo apt-get install redis-server"
    return f"Set PACELINE_REDIS_URL to a server that you have, or run:\n    {command}"


if __name__ == "__main__":
    try:
        echo(find_server())
    except InputError as error:
        sys.exit(str(error))
