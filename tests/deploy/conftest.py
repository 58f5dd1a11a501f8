import os
import sys
from pathlib import Path

import pytest

from paceline.launch import logs
from paceline.launch.backends import calls
from paceline.launch.scheduling import scheduled_run as scheduled
from tests.deploy.samples import SECRET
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
