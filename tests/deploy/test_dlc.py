"""The official SDK against a local server."""

import json
import os
import subprocess

import pytest

import paceline
from paceline.launch.backends.dlc import STATES
from paceline.launch.service_commands import override
from tests.deploy.dlc_server import KEY_SECRET
from tests.deploy.samples import (
    AWKWARD,
    PROCESSOR,
    SECRET,
    assert_no_secret_in,
    split_recipe,
    write_launch,
)
from tests.ports import free_port
from tests.scripts.test_workers import calm_run, copy_script
from tests.system import harness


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


def test_a_log_that_dlc_has_cut_says_so(dlc, program, caplog):
    run = paceline.submit(program, on="dlc")
    dlc.job["Status"], dlc.logs["worker-0"] = "Running", list(map(str, range(2500)))
    assert len(list(run.logs())) == 2000
    assert "only the last 2000 lines of worker-0" in caplog.text
