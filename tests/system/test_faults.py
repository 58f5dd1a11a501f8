"""Every service is killed and frozen at every chosen point, and the weights are the undisturbed run's."""

import os
import signal
import sys
from contextlib import suppress

import psutil
import pytest

from paceline.dashboard.overview import read_overview
from tests.system.harness import Run, is_running, paceline, running, wait_until

SERVICES = ["loader", "tokenizer", "trainer", "params", "coordinator", "redis"]
TWO_OF_EACH = ("replicas.trainer=2", "replicas.params=2")


def rollbacks(run):
    log = (run.folder.files.read("logs/coordinator-0.log") or b"") + (
        run.folder.files.read("logs/coordinator-1.log") or b""
    )
    return log.count(b"resuming from the checkpoint") + log.count(b"starting from step 0")


@pytest.mark.parametrize("action", ["SIGKILL", "SIGSTOP"])
@pytest.mark.parametrize("victim", SERVICES)
def test_a_fault_at_each_point(job, faults, reference, victim, action):
    faults.at("mid_step", 4, action, victim)
    faults.at("between_updates", 14, action, victim)
    faults.at("mid_checkpoint", 20, action, victim)
    faults.hold(35)
    with Run(job, *TWO_OF_EACH, env=faults.env) as run:
        faults.play(run)
        run.until_step(34)
        loses_state = action == "SIGKILL" and victim == "params"
        assert (rollbacks(run) > 0) == loses_state

        run.until(lambda: 30 in run.checkpoints, "the checkpoint of step 30")
        run.until_ready("trainer", 2)
        faults.at("recovery", 30, action, victim)
        os.kill(run.members("params")[0].pid, signal.SIGKILL)
        faults.play(run)
        faults.hold(None)
        run.finish().assert_equals(reference)
    assert len(faults.fired()) == 4
    assert run.summary["restarts"] == (5 if action == "SIGKILL" else 1)


@pytest.mark.cold
def test_each_service_is_killed_where_every_process_starts_anew(job, faults, reference):
    """As users' processes do: none is a fork, and each has a hash seed of its own."""
    for step, victim in enumerate(SERVICES):
        faults.at("mid_step", 3 + 6 * step, "SIGKILL", victim)
    with Run(job, env=faults.env | {"PYTHONHASHSEED": "random"}) as run:
        faults.play(run)
        run.finish().assert_equals(reference)
    assert len(faults.fired()) == run.summary["restarts"] == len(SERVICES)


@pytest.mark.parametrize("transport", ["auto", "tcp", "bus"])
def test_a_push_that_reached_only_one_shard(job, faults, reference, transport):
    faults.at("mid_push", 5, "SIGKILL", "trainer")
    faults.at("mid_push", 12, "SIGSTOP", "params")
    faults.at("mid_push", 17, "SIGKILL", "coordinator")
    faults.at("before_commit", 30, "SIGKILL", "coordinator")
    with Run(job, "replicas.params=2", f"transport={transport}", env=faults.env) as run:
        faults.play(run)
        run.finish().assert_equals(reference)
    assert rollbacks(run) == 0


def test_all_processes_die_at_once(job, faults, reference):
    faults.at("mid_step", 4, "SIGKILL", "all")
    faults.at("mid_checkpoint", 30, "SIGKILL", "all")
    with Run(job, env=faults.env) as run:
        faults.play(run)
        run.finish().assert_equals(reference)
    assert [len(pids) for pids in faults.fired().values()] == [6, 6]
    assert "resuming from the checkpoint of step 20" in run.output


def test_nothing_outlives_a_killed_launcher_and_the_same_command_resumes(job, faults, reference):
    faults.hold(25)
    with Run(job, env=faults.env) as run:
        run.until(lambda: 20 in run.checkpoints, "a checkpoint")
        run.until(lambda: read_overview(run.folder).step == 24, "the overview had the last step")
        assert "already running" in paceline("run", job, status=2)
        family, private_folder = run.descendants(), run.launch.private_folder
        os.kill(run.members("loader")[0].pid, signal.SIGSTOP)
        run.process.kill()
        wait_until(lambda: not any(map(is_running, family)), "the family's end")
    assert len(family) in (7, 8)  # A process may stand by for the shard.
    assert not os.path.exists(private_folder)  # noqa: PTH110
    assert "interrupted at step 24, and resumes from step 20" in paceline("status", run.out)
    assert "resuming from the checkpoint of step 20" in paceline("run", job)
    run.assert_equals(reference)


def test_a_frozen_coordinator_is_fenced_out_by_a_standby(job, faults, reference):
    faults.at("between_updates", 15, "SIGSTOP", "coordinator")
    faults.hold(35)
    with Run(job, "replicas.coordinator=2", "replicas.params=2", env=faults.env) as run:
        (frozen,) = run.until(lambda: faults.fired().get(0), "the freeze")
        run.until_step(34)
        faults.play(run)
        run.until_ready("coordinator", 2)
        (leader,) = (member.pid for member in run.members("coordinator") if member.pid != frozen)
        os.kill(leader, signal.SIGKILL)
        faults.hold(None)
        run.finish().assert_equals(reference)
    assert rollbacks(run) == 0
    assert "going on from step 15" in run.output


def test_a_spare_replaces_a_frozen_shard_which_comes_back_as_the_spare(job, faults, reference):
    faults.hold(15)
    with Run(job, env=faults.env) as run:
        run.until_step(14)
        (first,) = run.members("params")
        with running([sys.executable, "-m", "paceline_params", "serve", job]) as spare:
            run.until_ready("params", 2)
            os.kill(first.pid, signal.SIGSTOP)
            faults.hold(35)
            run.until_step(34)
            os.kill(first.pid, signal.SIGCONT)
            run.until_ready("params", 2)
            spare.kill()
            faults.hold(None)
            run.finish().assert_equals(reference)
    assert f"{first.id} is silent, and a spare is ready" in run.output
    assert (rollbacks(run), run.summary["restarts"]) == (2, 0)


def test_a_process_stands_by_to_become_a_shard_that_has_no_copy(job, faults, reference):
    faults.hold(15)
    with Run(job, env=faults.env) as run:
        run.until_step(14)
        standby, (first,) = run.until(run.standby, "a process stands by"), run.members("params")
        os.kill(first.pid, signal.SIGKILL)
        faults.hold(35)
        run.until_step(34)
        run.until(lambda: [each.pid for each in run.members("params")] == [standby], "it is the shard")
        priorities = set()
        for thread in psutil.Process(standby).threads():
            with suppress(ProcessLookupError):  # It has ended since.
                priorities.add(os.getpriority(os.PRIO_PROCESS, thread.id))
        assert priorities == {os.nice(0)}
        faults.hold(None)
        run.finish().assert_equals(reference)
    assert run.folder.files.read("logs/params-0.log").count(b"holding shard 0") == 2


def test_a_stuck_trainer_holds_up_no_step_no_fresh_start_and_no_export(job, faults, reference):
    faults.at("mid_step", 3, 3600)
    faults.at("mid_step", 6, "SIGKILL", "params")
    with Run(job, env=faults.env) as run:
        run.until(faults.fired, "the first trainer, which is the first to be asked, was stuck")
        paceline("scale", run.out, "trainer=2")
        run.finish().assert_equals(reference)
    assert (len(faults.fired()), run.summary["restarts"]) == (2, 1)
    assert "starting from step 0" in run.output


def test_a_lone_trainer_that_takes_long_over_a_batch_is_left_to_it(job, faults, reference):
    faults.at("mid_step", 10, 12)
    with Run(job, env=faults.env) as run:
        run.finish().assert_equals(reference)
    assert (len(faults.fired()), run.summary["restarts"], len(faults.computed())) == (1, 0, 40 * 3)
