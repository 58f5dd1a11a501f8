"""Runs a script as `python` does, but in a warm process."""

import subprocess
import sys

from tests.system.harness import DEADLINE_SECONDS

_RUN = "import torch, runpy, sys; del sys.argv[0]; found = runpy.run_path(sys.argv[0], run_name='__main__')"


def python_command(script, *arguments, then=""):
    return [sys.executable, "-c", f"{_RUN}; {then}", str(script), *map(str, arguments)]


def python(script, *arguments, then="", status=0, **options):
    """`then` is code that gets the script's globals as `found`."""
    done = subprocess.run(
        python_command(script, *arguments, then=then),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=DEADLINE_SECONDS,
        **options,
    )
    assert done.returncode == status, done.stdout
    return done.stdout
