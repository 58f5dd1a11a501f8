"""The official SDK against a local server. The rules that all schedulers share are tested here too."""

import json
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import tomli_w

import paceline
from paceline.launch.backends.dlc import STATES, Dlc
from paceline.launch.scheduling import scheduled_run as scheduled
from paceline.launch.service_commands import override
from paceline.storage.folder import Folder
from tests.deploy.dlc_server import KEY_ID, KEY_SECRET, DlcServer
from tests.deploy.samples import (
    AWKWARD,
    PROCESSOR,
    SECRET,
    assert_no_secret_in,
    free_port,
    split_recipe,
    write_launch,
)
from tests.scripts.test_workers import calm_run, copy_script
from tests.system import harness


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


def pod(job, rank, port):
    """The arguments of its process."""
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "RANK": str(rank), "WORLD_SIZE": "2"}
    variables = PROCESSOR | {"PATH": os.environ["PATH"]} | job["Envs"] | place
    return {"env": variables, "stdout": subprocess.PIPE, "text": True}


def run_two_pods(job):
    """What the worker's has printed, and the head's."""
    command, port = ["sh", "-c", job["UserCommand"]], free_port()
    with (
        harness.running(command, **pod(job, 1, port)) as worker,
        harness.running(command, **pod(job, 0, port)) as head,
    ):
        outputs = [each.communicate(timeout=240)[0] for each in (worker, head)]
    assert (worker.returncode, head.returncode) == (0, 0), outputs
    return outputs


def test_the_submitted_command_trains_the_job_once_per_rank(dlc, settings, tmp_path, reference):
    launch = {"check": True, "dlc": settings | {"pod_count": 2}}
    job = write_launch(tmp_path, launch, replicas={"params": 2})
    code = split_recipe(job)
    said = harness.paceline("run", job, "--on=dlc", "--detach")
    assert "as job dlc0000" in said
    assert "#/dlc/jobs/dlc0000/overview" in said
    assert "is already pending on dlc" in harness.paceline("run", job, status=2)
    for file in (job, *code):
        file.unlink()

    outputs = run_two_pods(dlc.job)
    assert "running params=1, trainer=1" in outputs[0]
    harness.Results(tmp_path / "run").assert_equals(reference)

    # As if the head's pod were lost at the very end.
    again = subprocess.run(["sh", "-c", dlc.job["UserCommand"]], **pod(dlc.job, 0, free_port()), timeout=120)
    assert (again.returncode, reference.summary["weights_sha256"] in again.stdout) == (0, True)

    dlc.job["Status"] = "Succeeded"
    status = json.loads(harness.paceline("status", tmp_path / "run", "--json"))
    assert (status["state"], status["step"], status["id"], status["on"]) == (
        "succeeded",
        40,
        "dlc0000",
        "dlc",
    )
    assert any("ready" in line for line in paceline.Run(tmp_path / "run").logs(service="trainer"))
    assert_no_secret_in(tmp_path / "run", KEY_SECRET)
    assert not any(SECRET in output or "token=" in output for output in outputs)


def test_a_script_travels_with_its_arguments_and_gives_the_bits_of_python(dlc, settings, tmp_path):
    (tmp_path / "alone").mkdir()
    calm, script = calm_run(tmp_path / "alone", "workers"), copy_script(tmp_path)
    launch = [override(f"launch.dlc.{key}", value) for key, value in (settings | {"pod_count": 2}).items()]
    assert "replicas.trainer=4" in harness.paceline(
        "run", script, *launch, f"out={tmp_path}/a", "--on=dlc", status=2
    )
    harness.paceline("run", script, *launch, "--on=dlc", "--detach", "--", "workers")
    script.unlink()
    assert "running trainer=2" in run_two_pods(dlc.job)[0]
    harness.Results(tmp_path / "calm").assert_equals(calm)


def test_a_dry_run_is_the_request_less_its_secrets(dlc, program):
    shown = paceline.dry_run(program, on="dlc")
    assert (dlc.calls, (program.parent / "runs").exists()) == ([], False)
    paceline.submit(program, on="dlc")
    # The SDK adds empty lists, and the server its own fields.
    sent = json.loads(
        json.dumps(dlc.job), object_hook=lambda each: {k: v for k, v in each.items() if v != []}
    )
    del sent["JobId"], sent["Status"], sent["Lag"]
    names = [each["Settings"]["Tags"]["paceline"] for each in (json.loads(shown), sent)]
    assert json.loads(shown.replace(*names).replace("<hidden>", "a-hub-token")) == sent
    assert "a-hub-token" not in shown
    assert (sent["UserCommand"], sent["WorkspaceId"]) == (AWKWARD, "12345")
    assert sent["DisplayName"].startswith("tune-trial_3-")
    assert [each["DataSourceId"] for each in sent["DataSources"]] == ["d-nas", "d-oss"]


def test_pods_in_a_quota_get_what_their_services_need(settings, tmp_path):
    quota = {key: value for key, value in settings.items() if key != "ecs_spec"} | {"resource_id": "quota1"}
    sizes = {"trainer": {"cpus": 4, "memory": "8G", "gpus": 1}, "params": {"cpus": 2, "memory": "1.5G"}}
    job = write_launch(tmp_path, {"dlc": quota | {"pod_count": 2}, **sizes}, replicas={"trainer": 4})
    (pods,) = json.loads(paceline.dry_run(job, on="dlc"))["JobSpecs"]
    assert pods["ResourceConfig"] == {"CPU": "11", "GPU": "2", "Memory": "18Gi"}
    job = write_launch(
        tmp_path, {"dlc": quota | {"pod_count": 2, "gpus": 2}, **sizes}, replicas={"trainer": None}
    )
    assert json.loads(paceline.dry_run(job, on="dlc"))["JobSpecs"] == [pods]
    with pytest.raises(paceline.InputError, match="gpus is 2, but the services of a pod ask for 3"):
        paceline.dry_run(job, "replicas.trainer=6", on="dlc")
    with pytest.raises(paceline.InputError, match="would get no GPU"):
        no_gpus = ("launch.dlc.gpus=0", "launch.trainer.gpus=0")
        paceline.dry_run(job, *no_gpus, "train.device=cuda", "launch.check=true", on="dlc")


def test_all_thirteen_statuses_and_an_unknown_one(dlc, program):
    expected = {
        "pending": "Creating Queuing Bidding EnvPreparing SanityChecking Restarting Unheard",
        "running": "Running Stopping",
        "succeeded": "SucceededReserving Succeeded",
        "failed": "FailedReserving Failed",
        "stopped": "Stopped",
    }
    assert len(STATES) == 13
    for state, words in expected.items():
        for word in words.split():
            run = paceline.submit(program, f"out={word}", on="dlc")
            job = list(dlc.jobs.values())[-1]
            job |= {"Status": word, "ReasonMessage": "because"}
            assert (run.status().state, run.status().reason) == (state, f"{word}: because")
            assert job["Status"] == ("Stopped" if "Reserving" in word else word)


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


def test_logs_are_followed_without_a_cursor(dlc, program):
    run = paceline.submit(program, on="dlc")
    dlc.job["Status"], dlc.logs["worker-0"] = "Running", ["first"]
    lines = run.logs(follow=True)
    assert next(lines) == "[worker-0] first"
    dlc.logs["worker-0"] += ["same", "same"]
    dlc.job["Status"] = "Failed"
    assert list(lines) == ["[worker-0] same"] * 2
    with pytest.raises(paceline.InputError, match="is not running"):
        run.scale(trainer=2)


@pytest.mark.parametrize(
    ("variable", "value", "error"),
    [
        ("ALIBABA_CLOUD_ACCESS_KEY_SECRET", "wrong", "SignatureDoesNotMatch"),
        ("ALIBABA_CLOUD_ACCESS_KEY_ID", "", "set ALIBABA_CLOUD_ACCESS_KEY_ID to"),
        ("HF_TOKEN", "", "launch.secrets names HF_TOKEN"),
    ],
)
def test_wrong_keys_queue_nothing(dlc, program, monkeypatch, variable, value, error):
    monkeypatch.setenv(variable, value)
    with pytest.raises(paceline.InputError, match=error):
        paceline.submit(program, on="dlc")
    assert (dlc.jobs, (program.parent / "runs").exists()) == ({}, False)
    (kept,) = (program.parent / "errors").iterdir()
    assert error in kept.read_text()


@pytest.mark.parametrize(
    ("override", "error"),
    [
        ("data.path=missing.txt", "missing.txt"),
        ("data.path=/elsewhere/*.txt", "the loader would not see /elsewhere"),
        ("tables.rows.init_from=/elsewhere/rows.safetensors", "the params would not see /elsewhere"),
        ("model.recipe=recipes.py:Tiniest", "no Recipe named 'Tiniest'"),
        ("model.recipe=missing.py:Tiny", "there is no file"),
        ("launch.dlc.job_type=TFJob", "several pods need"),
        ("launch.dlc.regoin=x", "Did you mean 'region'"),
    ],
)
def test_mistakes_are_found_before_the_queue(dlc, settings, tmp_path, override, error):
    job = write_launch(tmp_path, {"check": True, "dlc": settings | {"pod_count": 2}})
    with pytest.raises(paceline.InputError, match=error):
        paceline.submit(job, override, on="dlc")
    assert (dlc.jobs, (tmp_path / "run").exists()) == ({}, False)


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


def test_a_log_that_dlc_has_cut_says_so(dlc, program, caplog):
    run = paceline.submit(program, on="dlc")
    dlc.job["Status"], dlc.logs["worker-0"] = "Running", list(map(str, range(2500)))
    assert len(list(run.logs())) == 2000
    assert "only the last 2000 lines of worker-0" in caplog.text
