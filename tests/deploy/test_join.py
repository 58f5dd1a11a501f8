"""`paceline run --listen` and `paceline join`, on loopback. real/test_machines.py loses whole machines."""

import os
import re
import signal
import socket
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from paceline.base.errors import InputError
from paceline.bus import keys
from paceline.config.load import load_job
from paceline.launch.nodes.job_bundle import JobBundle
from paceline.launch.nodes.join_info import redis_password
from paceline_launcher.commands import join as node
from paceline_launcher.nodes.joined_nodes import JoinedNodes, read_bundle, read_head
from tests.deploy.samples import SECRET, assert_no_secret_in
from tests.ports import free_port
from tests.system.harness import PACELINE, Run, paceline, running, wait_until, write_job


@contextmanager
def joined(run, *flags, env=None):
    url = run.until(lambda: re.search(r"paceline join (\S+)", run.output), "the invitation")[1]
    command = [*PACELINE, "join", url, *flags]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with running(command, env=os.environ | (env or {}), **options) as process:
        yield process


def test_a_machine_joins_and_rejoins_after_the_head_is_preempted(job, faults, reference):
    listen = f"--listen=127.0.0.1:{free_port()}"
    faults.hold(15)
    with Run(job, listen, env=faults.env) as first, joined(first, "--trainers=2", env=faults.env) as join:
        first.until_ready("trainer", 3)
        first.until_step(14)
        guests = [each for each in psutil.Process(join.pid).children() if "serve" in each.cmdline()]
        assert len(guests) == 2
        shown = " ".join(word for each in (*guests, *first.descendants()) for word in each.cmdline())
        assert not any(secret in shown + first.output for secret in (SECRET, redis_password(SECRET)))

        with joined(first, env={"PACELINE_SECRET": "another"}) as stranger:
            assert "same PACELINE_SECRET" in stranger.communicate(timeout=120)[0]
            assert stranger.returncode == 2
        guests[0].kill()
        first.until(lambda: guests[0].pid not in [each.pid for each in first.members()], "its death was told")
        first.until_ready("trainer", 3)

        first.process.send_signal(signal.SIGTERM)
        first.finish(143)
        with Run(job, listen, env=faults.env) as second:
            second.until_ready("trainer", 3)
            faults.hold(None)
            second.finish().assert_equals(reference)
        said = join.communicate(timeout=60)[0]
    assert join.returncode == 0, said
    assert "the head was preempted" in said
    assert said.endswith("the job has succeeded\n")
    assert len(list((job.parent / "run/logs").glob("trainer-?.*.log"))) == 2
    assert_no_secret_in(job.parent / "run", redis_password(SECRET))


def test_a_stop_dismisses_those_who_joined(job, faults):
    faults.hold(3)
    with (
        Run(job, "--listen=127.0.0.1", env=faults.env) as run,
        joined(run, "--trainers=1", env=faults.env) as join,
    ):
        run.until_ready("trainer", 2)
        run.until_step(2)
        children = psutil.Process(join.pid).children()
        assert paceline("stop", run.out) == "stopped at step 2\n"
        assert (join.wait(60), join.stdout.read().splitlines()[-1]) == (0, "the job has stopped")
    wait_until(lambda: not any(each.is_running() for each in children), "the end of its processes")


def test_join_gives_up_on_a_head_that_never_comes():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        said = paceline(
            "join", f"paceline://127.0.0.1:{deaf.getsockname()[1]}/job", "--patience=0.3", status=1
        )
    assert "no head has answered" in said


@pytest.mark.parametrize(
    "url", ["127.0.0.1/job", "paceline://127.0.0.1/job", "paceline://:word@127.0.0.1/job"]
)
def test_a_wrong_url_is_refused_and_not_repeated(url):
    said = paceline("join", url, status=2)
    assert "give the URL that" in said
    assert "word" not in said


@pytest.mark.parametrize(
    ("gpus", "device", "here", "across"), [(8, "auto", 8, 16), (8, "cpu", 3, 3), (0, "auto", 3, 3)]
)
def test_each_gpu_gets_a_trainer(tmp_path, monkeypatch, gpus, device, here, across):
    monkeypatch.setattr(node, "gpus", lambda: gpus)
    monkeypatch.setattr(node, "cores", lambda: 64)
    job = load_job(write_job(tmp_path, train={"device": device}, replicas={"trainer": None}))
    assert (node.trainers_here(job), node.replicas_across(job, nodes=2)["trainer"]) == (here, across)


async def test_code_that_the_head_has_not_signed_is_never_run(bus, job):
    nodes = JoinedNodes(bus, JobBundle.of(load_job(job)), SECRET)
    await nodes._publish_state()
    head = await read_head(bus)
    await bus.connection.run(("SET", bus.key(keys.BUNDLE), nodes._signed))
    assert (await read_bundle(bus, head, SECRET)).job == load_job(job)
    await bus.connection.run(
        ("SET", bus.key(keys.BUNDLE), nodes._signed.replace(b"import torch", b"import this"))
    )
    with pytest.raises(InputError, match="not signed"):
        await read_bundle(bus, head, SECRET)
