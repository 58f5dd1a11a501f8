"""The exit statuses by which Compose restarts a container, or lets it rest."""

import signal
import sys

import pytest

from paceline.base.errors import InputError
from paceline.checkpoint.run_folder import Summary
from paceline.config.load import load_job
from paceline_launcher.compose import container_supervisor as keeper
from paceline_launcher.compose.job import await_result, prepare
from paceline_launcher.compose.state import State
from paceline_launcher.restart_policy import MOST_CRASHES


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.setattr(keeper, "POLL_SECONDS", 0.005)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    (tmp_path / "job.toml").write_text(f'out = "{tmp_path}/run"')
    return State(tmp_path)


def keep(state, script):
    return keeper.keep_service(state, ["sh", "-c", script])


def test_any_exit_is_a_failure_until_the_job_has_ended(state, tmp_path):
    assert [keep(state, script) for script in ("exit 0", "exit 1", "kill -9 $$")] == [1, 1, 137]
    state.run_folder().write_summary(Summary(state="failed", error="no", exit_status=1))
    assert keep(state, f"touch {tmp_path}/started") == 0 and not (tmp_path / "started").exists()
    assert state.ending().error == "no"


def test_a_command_that_keeps_crashing_ends_the_job(state):
    assert [keep(state, "exit 3") for _ in range(MOST_CRASHES)] == [3] * (MOST_CRASHES - 1) + [0]
    assert "exited with status 3" in state.ending().error


def test_last_words_end_the_job_with_their_cause(state):
    assert keeper.keep_service(state, [sys.executable, "-m", "paceline_loader", "serve", "job.toml"]) == 0
    assert state.ending().exit_status == 2 and "job.toml" in state.ending().error


def test_a_service_that_missed_the_end_is_stopped(state):
    (state.path / "summary").write_bytes(Summary(state="succeeded").dump())
    assert keep(state, f"cd {state.path}; mv summary ending.json; exec sleep 1000") == 0


def test_a_launch_opens_once_and_closes_with_the_jobs_status(tmp_path):
    (tmp_path / "state").mkdir()
    state, runs = State(tmp_path / "state"), tmp_path / "runs"
    state.end(Summary(state="stopped"))
    prepare(state, tmp_path, runs, ["train.steps=7"])
    with state.busy():
        prepare(state, tmp_path, runs, ["train.steps=8"])
    job = load_job(state.job_file)
    assert (job.out, job.transport, job.train.steps, state.ending()) == (str(runs / "demo"), "bus", 7, None)

    state.end(Summary(state="failed").failed_with(InputError("the recipe is wrong")))
    with pytest.raises(InputError, match="the recipe is wrong"):
        await_result(state)
    assert state.run_folder().read_summary().exit_status == 2
