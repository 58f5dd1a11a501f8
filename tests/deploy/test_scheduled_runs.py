"""The rules that all schedulers share, tried on DLC's local server."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

import paceline
from paceline.launch.backends.dlc import Dlc
from paceline.launch.scheduling import scheduled_run as scheduled
from paceline.storage.folder import Folder
from tests.deploy.dlc_server import KEY_SECRET
from tests.deploy.samples import (
    assert_no_secret_in,
    write_launch,
)
from tests.system import harness


@pytest.mark.parametrize(
    ("faults", "lag"),
    [(["lose"], 0), (["lose"], 3), (["throttle", "error", "drop", "lose"], 1), (["throttle"] * 3, 0)],
)
def test_a_troubled_submit_makes_one_job(dlc, program, faults, lag):
    dlc.faults["CreateJob"], dlc.list_lag = list(faults), lag
    dlc.faults["ListJobs"] = ["error", None, None, "throttle"]
    assert paceline.submit(program, on="dlc").status().id == dlc.job["JobId"]
    assert not dlc.faults["CreateJob"]


def test_a_twin_that_shows_too_late_is_stopped(dlc, program):
    dlc.faults["CreateJob"], dlc.list_lag = ["lose"], 10
    run = paceline.submit(program, on="dlc")
    assert {job_id: job["Status"] for job_id, job in dlc.jobs.items()} == {
        "dlc0000": "Stopped",
        run.status().id: "Creating",
    }


def test_a_submit_that_was_cut_short_is_found_by_the_next_shell(dlc, program, monkeypatch):
    def submit_and_die(*arguments, submit=Dlc.submit):
        submit(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Dlc, "submit", submit_and_die)
        paceline.submit(program, on="dlc")
    with pytest.raises(paceline.InputError, match="already pending on dlc, as job dlc0000"):
        paceline.submit(program, on="dlc")
    assert paceline.Run(program.parent / "runs/own").stop().state == "stopped"
    assert dlc.job["Status"] == "Stopped"


def test_a_submit_that_may_not_write_fails_with_the_cause(dlc, program, monkeypatch):
    def submit(*_):
        raise PermissionError(13, "Permission denied", "/cache")

    monkeypatch.setattr(Dlc, "submit", submit)
    with pytest.raises(paceline.InputError, match="Permission denied: '/cache'"):
        paceline.submit(program, on="dlc")
    assert paceline.Run(program.parent / "runs/own").status().state == "failed"


def test_a_submit_that_never_arrives_fails_only_after_a_while(dlc, program, monkeypatch):
    dlc.faults["CreateJob"] = ["throttle"] * 8
    with pytest.raises(paceline.JobError, match="It may have the job all the same"):
        paceline.submit(program, on="dlc")
    run = paceline.Run(program.parent / "runs/own")
    assert run.status().state == "pending"
    monkeypatch.setattr(scheduled, "LISTING_DELAY_SECONDS", 0)
    assert (run.status().state, dlc.jobs) == ("failed", {})


def test_of_racing_submits_one_wins(dlc, program, monkeypatch):
    together = threading.Barrier(3)
    monkeypatch.setattr(Dlc, "check", lambda _: together.wait(60))
    with ThreadPoolExecutor(3) as threads:
        errors = [threads.submit(paceline.submit, program, on="dlc") for _ in range(3)]
    assert sorted("already" in str(each.exception()) for each in errors) == [False, True, True]
    assert len(dlc.jobs) == 1


def test_failed_polls_change_nothing(dlc, program):
    run = paceline.submit(program, on="dlc")
    run.status()
    record = program.parent / "runs/own/submissions/000001.json"
    before, dlc.faults["GetJob"] = record.read_bytes(), ["error", "throttle", "drop"] * 4
    with pytest.raises(paceline.JobError, match="DLC gave no answer"):
        run.status()
    with pytest.raises(paceline.JobError, match="DLC gave no answer"):
        paceline.submit(program, on="dlc")
    assert (record.read_bytes(), dlc.job["Status"]) == (before, "Creating")
    dlc.faults["GetJob"], dlc.job["Status"] = ["error"] * 9, "Succeeded"
    assert run.wait().state == "succeeded"


def test_a_run_folder_that_is_out_of_reach_is_waited_for(dlc, program, monkeypatch):
    run, failures = paceline.submit(program, on="dlc"), []
    statuses = run.watch()
    assert next(statuses).state == "pending"

    def read(*arguments, read=Folder.read):
        if failures:
            raise failures.pop()
        return read(*arguments)

    monkeypatch.setattr(Folder, "read", read)
    failures += [OSError("slow down")] * 9
    with pytest.raises(paceline.JobError, match=r"cannot reach .*slow down"):
        run.stop()
    dlc.job["Status"] = "Succeeded"
    assert ([each.state for each in statuses], failures) == (["succeeded"], [])


def test_a_job_is_lost_only_if_the_scheduler_keeps_saying_so(dlc, program):
    run = paceline.submit(program, on="dlc")
    dlc.faults["GetJob"] = ["miss"] * 3
    assert (run.status().state, dlc.faults["GetJob"], dlc.job["Status"]) == ("pending", [], "Creating")
    dlc.jobs.clear()
    assert (run.status().state, run.status().reason) == ("stopped", "the scheduler no longer knows the job")


@pytest.mark.parametrize(("seconds", "meanwhile"), [(100, "pending"), (200, "failed")])
def test_a_slow_submit_that_another_machine_watches_is_never_left_running(
    dlc, program, monkeypatch, seconds, meanwhile
):
    out, seen = program.parent / "runs/own", []

    def submit_slowly(*arguments, submit=Dlc.submit):
        record = out / "submissions/000001.json"
        as_seen_later = {"host": "another", "renewed": time.time() - seconds}
        record.write_text(json.dumps(json.loads(record.read_text()) | as_seen_later))
        seen.append(paceline.Run(out).status().state)
        return submit(*arguments)

    monkeypatch.setattr(Dlc, "submit", submit_slowly)
    with pytest.raises(paceline.JobError, match="given up") if meanwhile == "failed" else nullcontext():
        paceline.submit(program, on="dlc")
    assert (seen, dlc.job["Status"]) == ([meanwhile], "Stopped" if meanwhile == "failed" else "Creating")
    assert (paceline.Run(out).status().state, paceline.Run(out).status().id) == (meanwhile, "dlc0000")


def test_a_failed_clean_up_keeps_the_ending_and_is_made_up_for(dlc, program):
    run = paceline.submit(program, on="dlc")
    dlc.job.update(Status="FailedReserving", ReasonMessage="exit 3")
    dlc.faults["StopJob"] = ["error"] * 3
    with pytest.raises(paceline.JobError, match="exit 3"):
        run.wait()
    assert dlc.job["Status"] == "FailedReserving"
    assert (run.status().state, dlc.job["Status"], run.status().state) == ("failed", "Stopped", "failed")


def test_a_job_that_someone_else_stopped_is_not_done(dlc, program):
    run = paceline.submit(program, on="dlc")
    dlc.job["Status"] = "Stopped"
    assert (run.wait().state, run.status().exit_status) == ("stopped", 143)


def test_a_refusal_is_raised_and_kept_without_secrets(dlc, program):
    dlc.faults["CreateJob"] = ["refuse"]
    with pytest.raises(paceline.InputError, match="no such spec") as refusal:
        paceline.submit(program, on="dlc")
    (kept,) = (program.parent / "errors").glob("tune-trial_3-*.log")
    assert all(
        '"HF_TOKEN":"<hidden>"' in text.replace(" ", "") for text in (str(refusal.value), kept.read_text())
    )
    assert_no_secret_in(program.parent, "a-hub-token", KEY_SECRET)
    assert paceline.Run(program.parent / "runs/own").status().state == "failed"
    assert paceline.submit(program, on="dlc").status().state == "pending"


def test_a_job_whose_files_only_the_cluster_has_is_remembered_here(dlc, settings, tmp_path, caplog):
    job = write_launch(tmp_path, {"check": True, "dlc": settings | {"nas_mount_path": "/no-such-nas"}})
    paths = ["out=/no-such-nas/runs/big", "data.path=/no-such-nas/*.txt", "data.validation=0.1"]
    run = paceline.submit(job, *paths, on="dlc")
    assert (run.location[:-8], run.status().state) == (str(tmp_path / "runs/big-"), "pending")
    with pytest.raises(paceline.InputError, match="already pending"):
        paceline.submit(job, *paths, on="dlc")
    namesake = paceline.submit(job, *paths, "out=/no-such-nas/other/big", "launch.check=false", on="dlc")
    assert namesake.status().id != run.status().id
    assert "checked when the job starts" in caplog.text
    assert not os.path.exists("/no-such-nas")  # noqa: PTH110
    with pytest.raises(paceline.InputError, match="keeps the machines that it has"):
        run.scale(trainer=2)


def test_a_sweep_asks_the_cluster_how_a_run_in_its_own_folder_has_ended(dlc, settings, tmp_path):
    job = write_launch(tmp_path, {"dlc": settings | {"nas_mount_path": "/no-such-nas"}})
    paths = ["out=/no-such-nas/runs", "data.path=/no-such-nas/*.txt", "data.validation=0.1"]
    dlc.first_status = "Succeeded"
    table = harness.paceline("sweep", job, *paths, "seed=1,2", "--on=dlc").splitlines()[-2:]
    assert [line.split()[:2] for line in table] == [["1", "succeeded"], ["2", "succeeded"]]
