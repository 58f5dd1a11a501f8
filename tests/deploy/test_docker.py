"""`--on docker`, against a stand-in for the command. No real `docker` is on the PATH."""

import csv
import json
import shlex
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import paceline
from paceline.launch.nodes.job_bundle import JobBundle
from tests.deploy.samples import AWKWARD, SECRET, assert_no_secret_in, write_launch
from tests.system import harness


class Engine:
    def __init__(self, folder):
        self.file = folder / "state.json"
        self.file.write_text(
            '{"containers": {}, "networks": [], "calls": [], "is_down": 0, "lose_reply_at": 0}'
        )
        script = Path(__file__).with_name("docker_stand_in.py").read_text()
        (folder / "docker").write_text(f"#!{sys.executable} -IS\n{script}")
        (folder / "docker").chmod(0o755)

    @property
    def state(self):
        return json.loads(self.file.read_text())

    @property
    def containers(self):
        """By their service and number."""
        return {"-".join(name.split("-")[-2:]): each for name, each in self.state["containers"].items()}

    @contextmanager
    def changed(self):
        yield (state := self.state)
        self.file.write_text(json.dumps(state))

    def end(self, which, status, **more):
        with self.changed() as state:
            (name,) = (name for name in state["containers"] if name.endswith(which))
            state["containers"][name]["State"] = {"Status": "exited", "ExitCode": status, **more}

    def assert_is_empty(self):
        assert (self.state["containers"], self.state["networks"]) == ({}, [])


@pytest.fixture
def engine(tmp_path_factory, monkeypatch):
    engine = Engine(tmp_path_factory.mktemp("engine"))
    monkeypatch.setenv("PATH", str(engine.file.parent))
    monkeypatch.setenv("STAND_IN_STATE", str(engine.file))
    return engine


def values(container, option):
    return [value for key, value in container["Options"] if key == option]


def test_each_service_gets_its_own_resources_and_paths(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-hub-token")
    folder = tmp_path / 'it\'s "here": $HOME'
    trainer = {"cpus": 1.5, "memory": "2G", "gpus": 1, "image": "mine:cuda", "mounts": ["models:/models:ro"]}
    launch = {"env": {"NOTE": AWKWARD}, "secrets": ["HF_TOKEN"], "trainer": trainer}
    job = write_launch(folder, launch, replicas={"trainer": 2})
    shown = paceline.dry_run(job, on="docker")
    assert engine.state["calls"] == []
    status = paceline.submit(job, on="docker").status()
    assert (status.state, status.url) == ("running", "http://127.0.0.1:49153")

    made = [call for call in engine.state["calls"] if call[0] == "run" or call[:2] == ["network", "create"]]
    words = shlex.split(shown)
    words = [
        word.replace(words[words.index("create") + 2], status.id) for word in words[words.index("docker") :]
    ]
    assert words == [word for call in made for word in ("docker", *call)]
    assert not any(secret in shown + str(engine.state["calls"]) for secret in (SECRET, "a-hub-token"))
    assert_no_secret_in(folder, "a-hub-token")

    head, loader, second = (engine.containers[name] for name in ("coordinator-0", "loader-0", "trainer-1"))
    assert [values(second, key) for key in ("cpus", "memory", "gpus")] == [["1.5"], ["2048m"], ['"device=1"']]
    assert (second["Words"][0], loader["Words"][0], values(loader, "cpus")) == ("mine:cuda", "paceline", [])
    assert [list(csv.reader(values(each, "mount"))) for each in (head, loader, second)] == [
        [["type=bind", f"source={folder}/run", f"target={folder}/run"]],
        [["type=bind", f"source={folder}", f"target={folder}", "readonly"]],
        [["type=volume", "source=models", "target=/models", "readonly"]],
    ]
    variables = dict(each.split("=", 1) for each in head["Config"]["Env"])
    assert [variables[name] for name in ("NOTE", "HF_TOKEN", "PACELINE_SECRET")] == [
        AWKWARD,
        "a-hub-token",
        SECRET,
    ]
    assert list(JobBundle.load(variables["PACELINE_BUNDLE"]).files) == [str(folder / "recipes.py")]
    assert [values(each, "publish") for each in (head, loader)] == [["127.0.0.1::8080"], []]


def test_a_new_shell_scales_reads_and_stops_it(engine, job, monkeypatch):
    out = job.parent / "run"
    assert "submitted to docker" in harness.paceline(
        "run", job, "launch.check=false", "--on=docker", "--detach"
    )
    monkeypatch.delenv("PACELINE_SECRET")
    harness.paceline("scale", out, "trainer=3")
    assert f"PACELINE_SECRET={SECRET}" in engine.containers["trainer-2"]["Config"]["Env"]
    paceline.Run(out).scale(trainer=2)
    assert [name for name in engine.containers if "trainer" in name] == ["trainer-0", "trainer-1"]
    assert harness.paceline("status", out).startswith("running on docker, as job paceline-run-")
    assert harness.paceline("stop", out) == "stopped\n"
    engine.assert_is_empty()
    assert harness.paceline("logs", out, "--service=trainer").count("a line of") == 2


def test_ctrl_c_stops_a_job_that_is_being_followed(engine, job):
    with harness.Run(job, "launch.check=false", "--on=docker") as run:
        run.until(lambda: "track it at http://127.0.0.1:49153/?token=" in run.output, "the tracking URL")
        run.process.send_signal(signal.SIGINT)
        run.finish(130)
    assert any(call[0] == "stop" for call in engine.state["calls"])
    engine.assert_is_empty()


@pytest.mark.parametrize(
    ("which", "status", "more", "state", "reason"),
    [
        ("coordinator-0", 0, {}, "succeeded", "exited with status 0"),
        ("coordinator-0", 137, {"OOMKilled": True}, "failed", "ran out of memory"),
        ("coordinator-0", 143, {}, "stopped", "exited with status 143"),
        ("loader-0", 1, {}, "failed", "loader-0 exited with status 1"),
    ],
)
def test_every_ending_leaves_nothing(engine, job, which, status, more, state, reason):
    run = paceline.submit(job, "launch.check=false", on="docker")
    engine.end(which, status, **more)
    assert (run.status().state, run.status().reason.endswith(reason)) == (state, True)
    engine.assert_is_empty()


def test_a_lost_reply_and_an_engine_that_is_away(engine, job):
    with engine.changed() as state:
        state["lose_reply_at"] = 2
    run = paceline.submit(job, "launch.check=false", on="docker")
    assert len(engine.containers) == sum(call[0] == "run" for call in engine.state["calls"]) == 5
    with engine.changed() as state:
        state["is_down"] = True
    with pytest.raises(paceline.JobError, match="Cannot connect"):
        run.status()
    with pytest.raises(paceline.InputError, match="Start the Docker engine"):
        paceline.submit(job, "out=other", on="docker")
    with engine.changed() as state:
        state["is_down"] = False
    assert run.status().state == "running"


def test_a_refusal_halfway_leaves_nothing(engine, job):
    with pytest.raises(paceline.InputError, match="pull access denied"):
        paceline.submit(job, "launch.check=false", "launch.trainer.image=missing", on="docker")
    assert any(call[0] == "rm" for call in engine.state["calls"])
    engine.assert_is_empty()


@pytest.mark.parametrize(
    ("on", "program"), [("docker", "docker"), ("kubernetes", "kubectl"), ("slurm", "sbatch")]
)
def test_a_missing_command_is_named(tmp_path, monkeypatch, on, program):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(paceline.InputError, match=f"there is no `{program}` command here"):
        paceline.submit(write_launch(tmp_path, {"mounts": [str(tmp_path)]}), on=on)
