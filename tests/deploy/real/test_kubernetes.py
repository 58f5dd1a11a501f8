import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import paceline
from tests.deploy.real.kubernetes_cluster import Cluster, Kubelet
from tests.deploy.real.network import Network
from tests.deploy.real.served_run import call, served_run
from tests.deploy.samples import AWKWARD, assert_no_secret_in, split_recipe, write_launch
from tests.system import harness
from tests.system.harness import Results, wait_until

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start()
        yield cluster


@pytest.fixture
def space(cluster, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(cluster.settings))
    monkeypatch.setenv("KUBECACHEDIR", str(cluster.folder / "cache"))
    monkeypatch.setenv("PATH", f"{cluster.kubectl.parent}:{os.environ['PATH']}")
    return cluster.add_namespace()


@pytest.fixture
def write(space, tmp_path):
    def write(keep_seconds=300, **launch):
        cluster = {"namespace": space.name, "keep_seconds": keep_seconds}
        return write_launch(tmp_path, {"mounts": [str(tmp_path)], "kubernetes": cluster, **launch})

    return write


@pytest.fixture
def kubelet(space, tmp_path_factory):
    with Network(tmp_path_factory.mktemp("pods")) as network, Kubelet(space, network) as kubelet:
        yield kubelet


def until_trainers_stand_at(run, step, count):
    def is_so():
        launch = harness.live_launch(Results(run.location).folder)
        ready = (
            [each for each in launch.members if (each.service, each.state) == ("trainer", "ready")]
            if launch
            else []
        )
        return launch and (launch.step, len(ready)) == (step, count)

    wait_until(is_so, f"{count} trainers at step {step}", 400)


def test_the_pods_train_through_a_resize_and_the_loss_of_their_head(space, write, kubelet, faults, reference):
    faults.hold(16)
    job = write(keep_seconds=5, env=faults.env)
    code = split_recipe(job)
    run = paceline.submit(job, on="kubernetes")
    for file in code:
        file.unlink()
    until_trainers_stand_at(run, 15, 1)
    assert (run.status().state, run.status().reason) == ("running", "Running")
    for pod in space.all("pods"):
        (container,), machine = pod["spec"]["containers"], kubelet.machines[pod["metadata"]["name"]]
        for probe in ("livenessProbe", "readinessProbe"):
            port, route = container["ports"][0]["containerPort"], container[probe]["httpGet"]["path"]
            assert call(machine, machine.address, port, route)[0] == 200

    assert "scaled to trainer=2" in harness.paceline("scale", run.location, "trainer=2")
    assert space.call("GET", f"jobs/{run.status().id}-trainer")["spec"]["backoffLimit"] == 40
    assert "only trainers" in harness.paceline("scale", run.location, "params=2", status=2)
    until_trainers_stand_at(run, 15, 2)
    head = space.pods_of("coordinator")[0]["metadata"]["name"]
    space.call("DELETE", f"pods/{head}")
    wait_until(lambda: head in kubelet.statuses, "the head's end")
    assert Results(run.location).checkpoints[0] == 15
    assert not run.status().has_ended
    faults.hold(None)

    wait_until(lambda: len(kubelet.statuses) == 7, "every pod's end", 400)
    assert kubelet.statuses == dict.fromkeys(kubelet.machines, 0) | {head: 143}
    space.assert_empties()  # With no command watching.
    assert run.status().state == "succeeded"
    Results(run.location).assert_equals(reference)
    assert "direct TCP" in "\n".join(run.logs(service="trainer"))
    assert_no_secret_in(job.parent)


def test_a_stop_writes_a_checkpoint_and_leaves_nothing(space, write, kubelet, faults):
    faults.hold(4)
    run = paceline.submit(write(env=faults.env), on="kubernetes")
    until_trainers_stand_at(run, 3, 1)
    assert harness.paceline("stop", run.location) == "stopped at step 3\n"
    assert Results(run.location).checkpoints == [3]
    space.assert_empties()


def test_a_trainers_error_fails_the_job_and_leaves_nothing(space, write, kubelet):
    job = write()
    job.with_name("recipes.py").write_text("import a_package_that_is_not_there\n")
    assert "a_package_that_is_not_there" in harness.paceline(
        "run", job, "--on=kubernetes", status=2, timeout=600
    )
    space.assert_empties()
    assert [status for name, status in kubelet.statuses.items() if "coordinator" in name] == [2]


def test_a_job_that_has_lost_a_service_for_good_ends_with_nobody_watching(space, write, tmp_path_factory):
    run = paceline.submit(write(keep_seconds=1, patience_seconds=5), on="kubernetes")
    (loader,) = wait_until(lambda: space.pods_of("loader"), "the loader's pod")
    space.end(loader, 2)
    with Network(tmp_path_factory.mktemp("pods")) as network, Kubelet(space, network):
        space.assert_empties()
    assert (run.status().state, "has had no loader" in run.status().reason) == ("failed", True)


@pytest.mark.parametrize(("status", "state"), [(0, "succeeded"), (1, "failed")])
def test_states_and_reasons_come_from_the_cluster(space, write, status, state):
    run = paceline.submit(write(), on="kubernetes")
    (head,) = wait_until(lambda: space.pods_of("coordinator"), "the head's pod")
    space.set_state(head, "Pending", {"waiting": {"reason": "ImagePullBackOff", "message": "no such image"}})
    assert (run.status().state, run.status().reason) == ("pending", "ImagePullBackOff: no such image")
    assert space.cluster.call("GET", run.status().url.removeprefix(space.cluster.url))["kind"] == "Job"
    space.end(head, status, "its last words")
    ended = next(each for each in run.watch() if each.has_ended)
    assert (ended.state, "its last words" in ended.reason) == (state, bool(status))
    space.assert_empties()


def test_a_lost_reply_makes_one_job_and_text_stays_text(space, write, tmp_path, monkeypatch):
    lose = f'[ "$3" = apply ] && mkdir {tmp_path}/lost 2>/dev/null && echo "unexpected EOF" >&2 && exit 1'
    (tmp_path / "kubectl").write_text(f'#!/bin/sh\n{space.cluster.kubectl} "$@" || exit\n{lose}\nexit 0\n')
    (tmp_path / "kubectl").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    texts = {
        "NOTE": AWKWARD,
        "YES": "y",
        "NUMBER": "1e3",
        "OCTAL": "0o17",
        "NOTHING": "~",
        "PAGE": "a\n  b \n\n",
    }
    resources = {"cpus": 0.5, "memory": "1.5G", "gpus": 1, "node_selector": {"pool": "y"}}
    run = paceline.submit(write(env=texts, trainer=resources), on="kubernetes")
    assert (tmp_path / "lost").exists()
    assert len(space.all("jobs")) == 5
    assert texts.items() <= space.all("configmaps")[0]["data"].items()
    (trainer,) = wait_until(lambda: space.pods_of("trainer"), "the trainer's pod")
    assert trainer["spec"]["containers"][0]["resources"]["requests"] == {
        "cpu": "500m",
        "memory": "1536Mi",
        "nvidia.com/gpu": "1",
    }
    assert run.stop().state == "stopped"
    space.assert_empties()


@pytest.mark.parametrize(
    ("override", "error"),
    [
        ("launch.kubernetes.context=guest", "you may not create jobs"),
        ("launch.kubernetes.context=nowhere", "get-contexts"),
        ('launch.loader.mounts=["missing:/data"]', "no volume claim 'missing'"),
        ('launch.trainer.node_selector={"not a label"="x"}', "not a label"),
    ],
)
def test_a_refused_job_leaves_nothing(space, write, override, error):
    with pytest.raises(paceline.InputError, match=error):
        paceline.submit(write(), override, on="kubernetes")
    space.assert_empties()


def test_the_plain_manifests_are_accepted(space):
    manifests = Path(__file__).parents[3] / "deploy/kubernetes/paceline.yaml"
    command = ["kubectl", "apply", "--validate=strict", "-n", space.name, "-o", "json", "-f", manifests]
    assert len(json.loads(subprocess.check_output(command))["items"]) == 7
    wait_until(lambda: len(space.all("pods")) == 6, "its pods")


def test_the_servers_manifests_are_accepted_and_their_pod_answers(space, tmp_path):
    manifests = Path(__file__).parents[3] / "deploy/kubernetes/server.yaml"
    command = ["kubectl", "apply", "--validate=strict", "-n", space.name, "-o", "json", "-f", manifests]
    deployment, service = (each["spec"] for each in json.loads(subprocess.check_output(command))["items"])
    (container,) = deployment["template"]["spec"]["containers"]
    assert service["selector"] == deployment["template"]["metadata"]["labels"]
    port = {each["name"]: each["containerPort"] for each in container["ports"]}[
        service["ports"][0]["targetPort"]
    ]
    record, expected = served_run(tmp_path / "data/runs/example")
    arguments = [f"{tmp_path}{each}" if each.startswith("/data/") else each for each in container["args"]]
    with Network(tmp_path) as network:
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        (pod := network.add("server")).start(*arguments, env={"PATH": path, "PACELINE_TOKEN": "open"})
        ask = partial(call, network.add("caller"), pod.address, port)
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            wait_until(lambda probe=probe: ask(container[probe]["httpGet"]["path"])[0] == 200, probe)
        assert json.loads(ask("/predict", record, "open")[1]) == expected
