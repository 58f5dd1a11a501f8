"""deploy/compose.yaml: what Compose reads in it, and what its commands do."""

import json
import os
import subprocess
from functools import partial

import pytest

from tests.deploy.real.engine import Engine, read_project
from tests.deploy.real.served_run import call, served_run
from tests.scripts.test_workers import calm_run
from tests.system.harness import Results, paceline, write_job

pytestmark = pytest.mark.timeout(1500)

SERVICES = {"coordinator", "loader", "tokenizer", "params", "trainer"}
HELD = """
import os
import time
from pathlib import Path

from recipes import Tiny


class Held(Tiny):
    def loss(self, model, batch):
        while "METRICS" in os.environ and self.must_wait(Path(os.environ["METRICS"])):
            time.sleep(0.05)
        return super().loss(model, batch)

    def must_wait(self, metrics):
        steps = metrics.read_text().count("\\n") if metrics.exists() else 0
        return Path(__file__).with_name(f"hold-{steps // 10}").exists() and steps % 10 >= 3
"""
"""A recipe that waits a few steps after checkpoint N, for as long as there is a file hold-N."""


@pytest.fixture
def engine(tmp_path):
    with Engine(tmp_path) as engine:
        yield engine


def mounted(job):
    return {"JOB_FOLDER": job.parent, "JOB_FILE": job.name}


def test_only_the_dashboard_is_published_and_no_secret_is_an_argument(tmp_path):
    services = read_project(tmp_path)["services"]
    ports = {name: each["ports"] for name, each in services.items() if "ports" in each}
    assert [(name, port["host_ip"]) for name in ports for port in ports[name]] == [
        ("coordinator", "127.0.0.1")
    ]
    assert {name for name, each in services.items() if each.get("restart")} == {*SERVICES, "redis"}
    commands = json.dumps([[each["command"], each.get("healthcheck")] for each in services.values()])
    assert not any(line.partition("=")[2] in commands for line in (tmp_path / ".env").read_text().split())


def test_the_demo_trains_over_redis_streams_and_then_everything_ends(engine):
    assert engine.up(SET="train.steps=30") == 0
    engine.until(lambda: "ready, in job" in engine.log("coordinator-1"), "a call to Redis")
    engine.execute("redis-1", "sh", "-c", engine.services["redis"]["healthcheck"]["test"][1])
    assert "NOAUTH" in engine.execute("coordinator-1", "redis-cli", "-h", "redis", "ping")
    assert set(engine.finish().values()) == {0}
    assert all(len(container.statuses) == 1 for container in engine.containers.values())
    summary = Results(engine.folder / "runs/demo").summary
    assert (summary["state"], summary["steps"]) == ("succeeded", 30)
    assert summary["weights_sha256"] in engine.log("result-1")
    assert "Redis streams" in engine.log("trainer-1") + engine.log("trainer-2")

    engine.start(engine.containers["trainer-1"])
    assert engine.finish()["trainer-1"] == 0 and "is not started" in engine.log("trainer-1")
    assert engine.up(SET="train.steps=30") == 0 and set(engine.finish().values()) == {0}
    assert "finished already" in engine.log("prepare-1") and "is not started" in engine.log("coordinator-1")


def test_a_mounted_job_gets_the_local_weights_through_kills_scaling_and_a_stop(engine, tmp_path):
    job = write_job(tmp_path / "my job", model={"recipe": "held.py:Held"}, transport="tcp")
    job.with_name("held.py").write_text(HELD)
    paceline("run", job, f"out={tmp_path}/local")
    (tmp_path / "job.env").write_text(f"METRICS={tmp_path}/runs/run/metrics.jsonl")
    for name in ("hold-1", "hold-2"):
        job.with_name(name).touch()
    results, settings = Results(tmp_path / "runs/run"), mounted(job) | {"SHARDS": 2}

    assert engine.up(**settings, TRAINERS=1) == 0
    engine.until(lambda: len(results.metrics) >= 13, "step 13")
    status = json.loads(engine.execute("coordinator-1", "paceline", "status", results.out, "--json"))
    assert status["state"] == "running" and {each["service"] for each in status["members"]} == SERVICES
    assert "direct TCP" in engine.log("trainer-1")
    assert f"direct connections at {engine.containers['params-2'].machine.address}:7100" in engine.log(
        "params-2"
    )

    for name in (killed := ("params-1", "coordinator-1", "redis-1")):
        engine.containers[name].processes()[2].kill()
    engine.until(lambda: all(engine.containers[name].statuses for name in killed), "the restarts")
    assert engine.up(**settings, TRAINERS=2) == 0 and "the job is running" in engine.log("prepare-1")
    job.with_name("hold-1").unlink()
    engine.until(lambda: len(results.metrics) >= 23, "step 23")
    assert [engine.containers[name].statuses for name in killed] == [[137]] * 3

    engine.stop()
    assert engine.containers["result-1"].statuses == [143] and results.checkpoints[0] >= 23
    job.with_name("hold-2").unlink()
    assert engine.up(**settings, TRAINERS=2) == 0
    assert set(engine.finish().values()) == {0}
    results.assert_equals(Results(tmp_path / "local"))


def test_a_script_gives_the_bits_of_python(engine, tmp_path):
    (folder := tmp_path / "job").mkdir()
    calm = calm_run(folder)
    assert engine.up(**mounted(folder / "eventful.py"), TRAINERS=2) == 0
    assert set(engine.finish().values()) == {0}
    Results(tmp_path / "runs/eventful").assert_equals(calm)


def test_the_server_answers_callers_that_have_its_token(engine, tmp_path):
    record, expected = served_run(tmp_path / "runs/clicks")
    server = engine.up_alone("server", RUN="clicks", PACELINE_TOKEN="open")
    (port,) = engine.services["server"]["ports"]
    assert (port["host_ip"], engine.services["server"]["environment"]) == (
        "127.0.0.1",
        {"PACELINE_TOKEN": "open"},
    )
    ask = partial(call, engine.add("caller"), server.machine.address, port["target"])
    engine.until(lambda: ask("/readyz")[0] == 200, "the server's model")
    assert ask("/predict", record)[0] == 401
    assert json.loads(ask("/predict", record, "open")[1]) == expected
    engine.stop()
    assert server.statuses == [0]


def test_mistakes_end_every_container_once(engine, tmp_path):
    job = write_job(tmp_path / "job", model={"recipe": "recipes.py:Absent"})
    assert engine.up(**mounted(job), SET="data.path='no such file'", TRAINERS=1) == 2
    assert "no such file" in engine.log("prepare-1") and not engine.running()

    assert engine.up(**mounted(job), TRAINERS=1) == 0
    assert {name: status for name, status in engine.finish().items() if status} == {"result-1": 2}
    assert "Absent" in engine.log("result-1") and engine.containers["trainer-1"].statuses == [0]
    assert Results(tmp_path / "runs/run").summary["state"] == "failed"


def test_make_up_leaves_its_settings_for_compose_and_fails_with_the_job(tmp_path, pytestconfig):
    """A script stands in for the `docker compose` that needs an engine."""
    (deploy := tmp_path / "deploy").mkdir()
    job, settings = write_job(tmp_path / "it's `a` job"), r"""a='b c' d="e\n" #f"""
    (tmp_path / "compose").write_text('[ "$1" != ps ] || echo "$STATUS"\n')
    make = [
        "make",
        f"--file={pytestconfig.rootpath}/deploy/deploy.mk",
        "up",
        "IMAGES=",
        "COMPOSE=sh ../compose",
    ]

    def up(status, *arguments):
        env = os.environ | {"STATUS": str(status)}
        assert subprocess.run([*make, *arguments], cwd=tmp_path, env=env).returncode == status
        return read_project(deploy)["services"]

    first = up(0, f"JOB={job}", f"SET={settings} $$HOME", "TRAINERS=4")
    assert first["prepare"]["command"][1::3] == ["/job/job.toml", f"--settings={settings} $HOME"]
    assert (first["trainer"]["scale"], first["trainer"]["volumes"][0]["source"]) == (4, str(job.parent))
    second = up(2)
    assert second["trainer"]["volumes"][0]["source"] == "no-job"
    assert second["trainer"]["environment"] == first["trainer"]["environment"]
    assert (deploy / ".env").stat().st_mode & 0o777 == 0o600
