import json
import os
import shutil

import pytest

import paceline
from paceline.launch.redis_server import private_folder
from tests.deploy.real.network import Network
from tests.deploy.real.slurm_cluster import SlurmCluster
from tests.deploy.samples import AWKWARD, SECRET, assert_no_secret_in, split_recipe, write_launch
from tests.system import harness
from tests.system.harness import Results, wait_until
from tests.system.test_sparse_tables import write_job as write_sparse_job

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def _cluster():
    folder = private_folder()
    with Network(folder) as network:
        yield SlurmCluster(network)
    shutil.rmtree(folder)


@pytest.fixture
def slurm(_cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(_cluster.settings))
    monkeypatch.setenv("PATH", f"{_cluster.commands}:{os.environ['PATH']}")
    yield _cluster
    left = _cluster("squeue", "--noheader")
    _cluster("scancel", "--user=root")
    assert not left


def until_step(run, step):
    def is_there():
        status = run.status()
        assert not status.has_ended, "\n".join([status.reason, *run.logs()])
        return (status.state, status.step) == ("running", step)

    wait_until(is_there, f"step {step}", 400)


def test_a_job_on_two_nodes_gives_the_local_weights(slurm, tmp_path, reference):
    folder = tmp_path / 'it\'s a "job" at 100%j $(touch owned)'
    launch = {"check": True, "slurm": {"nodes": 2}, "env": {"NOTE": AWKWARD}}
    job = write_launch(folder, launch, replicas={"trainer": 2, "params": 2})
    recipe, _ = split_recipe(job)
    recipe.write_text(f"import os\nassert os.environ['NOTE'] == {AWKWARD!r}\n{recipe.read_text()}")
    slurm.lost_reply.touch()
    said = harness.paceline("run", job, "--on", "slurm", timeout=600)
    assert reference.summary["weights_sha256"] in said
    Results(folder / "run").assert_equals(reference)

    status = json.loads(harness.paceline("status", folder / "run", "--json"))
    name = slurm.field(status["id"], "Name")
    assert (status["state"], slurm.field(status["id"], "State")) == ("succeeded", "COMPLETED")
    assert slurm("squeue", "--noheader", "--states=all", f"--name={name}", "-o", "%i").split() == [
        status["id"]
    ]
    assert not slurm.lost_reply.exists()
    assert "running params=1, trainer=1" in (folder / f"run/submissions/{name}.out").read_text()
    assert (folder / "run/logs/params-0.node2.log").exists()
    assert SECRET not in slurm("scontrol", "write", "batch_script", status["id"], "-")
    assert_no_secret_in(folder)
    assert not list(tmp_path.rglob("owned"))
    assert "finished already" in harness.paceline("run", job, "--on", "slurm")


@pytest.mark.parametrize("partition", ["usual", "graceful"])
def test_a_preempted_job_is_requeued_and_resumes(slurm, tmp_path, faults, reference, partition):
    launch = {"slurm": {"nodes": 2, "partition": partition}, "env": faults.env}
    faults.hold(16)
    run = paceline.submit(write_launch(tmp_path, launch, replicas={"params": 2}), on="slurm")
    until_step(run, 15)
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    wait_until(lambda: run.status().state != "running", "the preemption")
    assert (run.status().state, Results(run.location).checkpoints[0]) == ("pending", 15)
    faults.hold(None)
    assert run.wait().state == "succeeded"
    assert slurm.field(run.status().id, "RestartCnt") == "1"
    Results(run.location).assert_equals(reference)


def test_a_rule_travels_and_the_run_goes_on_at_home(slurm, tmp_path):
    tables = {"rare": {"optimizer": "rules.py:Momentum", "lr": 0.2}}
    job = write_sparse_job(tmp_path, model={"recipe": "recipes.py:Bags"}, tables=tables)
    run = paceline.submit(job, "train.steps=6", "launch.check=false", on="slurm")
    away = (tmp_path / "rules.py").rename(tmp_path / "away")
    assert run.wait().step == 6
    away.rename(tmp_path / "rules.py")
    for out in ("run", "whole"):
        harness.paceline("run", job, "train.steps=12", f"out={out}")
    assert (run.status().on, run.status().step) == ("local", 12)
    assert run.status().summary["weights_sha256"] == Results(tmp_path / "whole").summary["weights_sha256"]


def test_a_stop_writes_a_checkpoint(slurm, tmp_path, faults):
    faults.hold(4)
    job = write_launch(tmp_path, {"slurm": {"nodes": 2}, "env": faults.env}, replicas={"params": 2})
    run = paceline.submit(job, on="slurm")
    until_step(run, 3)
    assert run.status().url.startswith("http://node1:")
    assert harness.paceline("stop", run.location) == "stopped at step 3\n"
    assert (Results(run.location).checkpoints, run.status().exit_status) == ([3], 0)


def test_a_queued_job_says_why_and_can_be_stopped(slurm, tmp_path):
    run = paceline.submit(write_launch(tmp_path, {"slurm": {"partition": "closed"}}), on="slurm")
    wait_until(lambda: run.status().reason == "PENDING: PartitionDown", "the reason")
    assert (run.stop().state, slurm.field(run.status().id, "State")) == ("stopped", "CANCELLED")


def test_an_error_on_the_second_node_fails_the_job(slurm, tmp_path):
    job = write_launch(tmp_path, {"slurm": {"nodes": 2}})
    job.with_name("recipes.py").write_text("import a_package_that_is_not_there\n")
    assert "a_package_that_is_not_there" in harness.paceline("run", job, "--on=slurm", status=2, timeout=600)
    assert slurm.field(paceline.Run(tmp_path / "run").status().id, "State") == "FAILED"


def test_a_wrong_partition_is_refused(slurm, tmp_path):
    with pytest.raises(paceline.InputError, match="invalid partition"):
        paceline.submit(write_launch(tmp_path, {"slurm": {"partition": "nowhere"}}), on="slurm")
