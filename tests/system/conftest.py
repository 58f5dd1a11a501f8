import fcntl
import os
import shutil
from pathlib import Path

import pytest

from tests.system.faults import Faults
from tests.system.harness import Results, paceline, write_job


def shared_run(tmp_path_factory, name, write, *overrides):
    """An undisturbed run, which test workers share."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "run" / "summary.json").exists():
            paceline("run", write(folder), *overrides, env=os.environ | {"PACELINE_REDIS_URL": ""})
    return Results(folder / "run")


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """The default job, with one process of each kind."""
    return shared_run(tmp_path_factory, "reference", write_job)


@pytest.fixture
def job(tmp_path):
    return write_job(tmp_path)


@pytest.fixture
def faults(tmp_path):
    return Faults(tmp_path / "faults")


@pytest.fixture
def half(tmp_path, tmp_path_factory):
    """A copy of the default job's folder, after 30 of its 40 steps."""
    run = shared_run(tmp_path_factory, "half", write_job, "train.steps=30", "replicas.params=2")
    return shutil.copytree(Path(run.out).parent, tmp_path / "half")
