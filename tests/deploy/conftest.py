import os
import sys
from pathlib import Path

import pytest
import tomli_w

from paceline.launch import logs
from paceline.launch.backends import calls
from paceline.launch.scheduling import scheduled_run as scheduled
from tests.deploy.dlc_server import KEY_ID, KEY_SECRET, DlcServer
from tests.deploy.samples import AWKWARD, SECRET
from tests.system.conftest import faults, job, reference  # noqa: F401


@pytest.fixture(autouse=True)
def _quick_and_closed(monkeypatch, _no_outside_redis):
    """Pauses are short, the job's secret is known, and no SDK or tool finds settings of this machine."""
    monkeypatch.setattr(calls, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(scheduled, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(logs, "_FETCH_SECONDS", 0.01)
    monkeypatch.setenv("PACELINE_SECRET", SECRET)
    monkeypatch.setenv("KUBECONFIG", os.devnull)
    monkeypatch.setenv("ALIBABA_CLOUD_ECS_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture
def dlc(monkeypatch):
    monkeypatch.setenv("ALIBABA_CLOUD_ACCESS_KEY_ID", KEY_ID)
    monkeypatch.setenv("ALIBABA_CLOUD_ACCESS_KEY_SECRET", KEY_SECRET)
    with DlcServer() as server:
        yield server
        server.shutdown()


@pytest.fixture
def settings(dlc, tmp_path):
    return {
        "endpoint": dlc.endpoint,
        "region": "cn-shanghai",
        "workspace_id": 12345,
        "image": "registry.example/paceline:1",
        "ecs_spec": "ecs.c6.large",
        "nas_data_source_id": "d-nas",
        "nas_mount_path": str(tmp_path),
    }


@pytest.fixture
def program(settings, tmp_path, monkeypatch):
    """A user's own command, in a job file with no [data] or [model]."""
    monkeypatch.setenv("HF_TOKEN", "a-hub-token")
    own = {"command": AWKWARD, "experiment_id": "tune", "environment_id": "trial_3", "log_dir": "errors"}
    launch = {"secrets": ["HF_TOKEN"], "dlc": settings | own | {"oss_data_source_id": "d-oss"}}
    (tmp_path / "own.toml").write_text(tomli_w.dumps({"launch": launch}))
    return tmp_path / "own.toml"
