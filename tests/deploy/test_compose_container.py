"""The exit statuses by which Compose restarts a container, or lets it rest."""

import os
import sys

import pytest

from paceline.base.errors import InputError
from paceline.checkpoint.run_folder import Summary
from paceline.config.load import load_job
from paceline.launch.supervision.restart_policy import MOST_CRASHES
from paceline_launcher.compose import container
from paceline_launcher.compose.job import prepare, result
from paceline_launcher.compose.state import ComposeState
from tests.system.harness import running, wait_until


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "POLL_SECONDS", 0.005)
    (tmp_path / "job.toml").write_text(f'out = "{tmp_path}/run"')
    return ComposeState(tmp_path)


def supervise(state, script):
    return container.supervise("sh", "-c", script, state=state)


def test_any_exit_is_a_failure_until_the_job_has_ended(state, tmp_path):
    assert [supervise(state, script) for script in ("exit 0", "exit 1", "kill -9 $$")] == [1, 1, 137]
    state.run_folder().write_summary(Summary(state="failed", error="no", exit_status=1))
    assert supervise(state, f"touch {tmp_path}/started") == 0 and not (tmp_path / "started").exists()
    assert state.ending().error == "no"


def test_a_command_that_keeps_crashing_ends_the_job(state):
    assert [supervise(state, "exit 3") for _ in range(MOST_CRASHES)] == [3] * (MOST_CRASHES - 1) + [0]
    assert "exited with status 3" in state.ending().error


def test_an_error_that_the_service_reports_ends_the_job(state):
    assert container.supervise(sys.executable, "-m", "paceline_loader", "serve", "job.toml", state=state) == 0
    assert state.ending().exit_status == 2 and "job.toml" in state.ending().error


def test_a_service_that_missed_the_end_is_stopped(state):
    (state.path / "summary").write_bytes(Summary(state="succeeded").dump())
    assert supervise(state, f"cd {state.path}; mv summary ending.json; exec sleep 1000") == 0


def test_a_launch_opens_once_and_closes_with_the_jobs_status(tmp_path):
    (tmp_path / "state").mkdir()
    state, runs = ComposeState(tmp_path / "state"), tmp_path / "runs"
    state.end(Summary(state="stopped"))
    prepare(tmp_path, runs=runs, shards=1, settings="train.steps=7", state=state)
    with state.busy():
        prepare(tmp_path, runs=runs, shards=1, settings="train.steps=8", state=state)
    job = load_job(state.job_file)
    assert (job.out, job.transport, job.train.steps, state.ending()) == (str(runs / "demo"), "bus", 7, None)

    state.end(Summary(state="failed").failed_with(InputError("the recipe is wrong")))
    with pytest.raises(InputError, match="the recipe is wrong"):
        result(state=state)
    assert state.run_folder().read_summary().exit_status == 2


def test_a_signal_is_passed_on_and_gives_the_exit_status(state, tmp_path):
    script = (
        f"trap 'touch {tmp_path}/told; exit' TERM; touch {tmp_path}/started; while :; do sleep 0.05; done"
    )
    command = [sys.executable, "-m", "paceline_launcher.compose", "supervise", "--", "sh", "-c", script]
    with running(command, env=os.environ | {"PACELINE_STATE": str(state.path)}) as process:
        wait_until((tmp_path / "started").exists, "the start")
        process.terminate()
        assert (process.wait(60), (tmp_path / "told").exists(), state.ending()) == (143, True, None)
