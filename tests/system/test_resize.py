"""Workers come and go on request, and hand their work back."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.system.harness import (
    DEADLINE_SECONDS,
    PACELINE,
    Results,
    Run,
    is_running,
    paceline,
    running,
    wait_until,
)


def test_scaling_every_service_up_and_down(job, faults, reference):
    faults.hold(14)
    with Run(job, env=faults.env) as run:
        run.until_step(13)
        said = paceline("scale", run.out, "trainer=4", "loader=2", "tokenizer=3", "params=3")
        assert "1 of the 4 trainers are spares" in said
        for service, count in {"trainer": 4, "loader": 2, "tokenizer": 3, "params": 3}.items():
            run.until_ready(service, count)
        faults.hold(36)
        run.until_step(35)
        files = run.folder.checkpoints.open(run.folder.checkpoints.committed()[0])[0].files
        assert len([each for each in files if not each.is_frozen]) == 3

        paceline("scale", run.out, "trainer=1", "loader=1", "tokenizer=1", "params=2")
        run.until(lambda: len(run.members()) == 7, "the surplus had left")
        faults.hold(None)
        run.finish().assert_equals(reference)
    assert run.summary["restarts"] == 0
    assert len({pid for pid, _ in faults.computed()}) >= 3
    assert "resuming from the checkpoint of step 13" in run.output
    assert "resuming from the checkpoint of step 35" in run.output
    assert (
        sum(
            not each.is_frozen
            for each in run.folder.checkpoints.open(run.folder.checkpoints.committed()[0])[0].files
        )
        == 2
    )


def test_services_started_by_hand_join_a_running_job(job, faults, reference):
    faults.hold(10)
    with Run(job, env=faults.env) as run:
        run.until_step(9)
        command = [sys.executable, "-m", "paceline_trainer", "serve", job]
        with running(command, env=os.environ | faults.env) as trainer:
            run.until_ready("trainer", 2)
            members = json.loads(paceline("status", run.out, "--json"))["members"]
            faults.hold(None)
            run.finish().assert_equals(reference)
            assert trainer.wait(30) == 0
    assert trainer.pid in {member["pid"] for member in members}
    assert trainer.pid in {pid for pid, _ in faults.computed()}


def test_sigterm_costs_no_step(job, faults, reference):
    faults.hold(14)
    with Run(job, env=faults.env) as run:
        for step, service in enumerate(["params", "trainer", "coordinator", "loader", "tokenizer"], 13):
            faults.hold(step + 1)
            run.until_step(step)
            run.until_ready(service, 1)
            process = psutil.Process(run.members(service)[0].pid)
            process.terminate()
            wait_until(lambda process=process: not is_running(process), f"the {service}'s exit")
            assert service != "params" or run.checkpoints[0] == step
        faults.hold(None)
        run.finish().assert_equals(reference)
    assert run.output.count("has left; starting it again") == 5
    assert "resuming from the checkpoint of step 13" in run.output
    assert run.output.count("resuming from") == 1


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), ("stop", 0)])
def test_a_stopped_run_has_a_checkpoint_and_resumes(job, faults, reference, how, status):
    faults.hold(18)
    with Run(job, env=faults.env) as run:
        run.until_step(17)
        family = run.descendants()
        if how == "stop":
            assert paceline("stop", run.out) == "stopped at step 17\n"
        else:
            run.process.send_signal(how)
        run.finish(status)
    assert not any(map(is_running, family))
    assert (run.summary["state"], run.summary["steps"], run.checkpoints) == ("stopped", 17, [17, 10])
    if how == signal.SIGINT:
        assert "resuming from the checkpoint of step 17" in paceline("run", job, "replicas.params=2")
        run.assert_equals(reference)


def test_ctrl_c_gets_its_checkpoint_although_it_has_ended_the_reader_of_the_output(job):
    with running([*PACELINE, "run", job, "train.steps=1000000"], stdout=subprocess.PIPE) as process:
        assert any(line.startswith(b"step 1/") for line in process.stdout)
        process.stdout.close()
        process.send_signal(signal.SIGINT)
        assert process.wait(DEADLINE_SECONDS) == 130
    results = Results(job.parent / "run")
    assert (results.summary["state"], results.checkpoints[0]) == ("stopped", results.summary["steps"])


def test_a_preemption_that_signals_every_process_gets_its_checkpoint(job, faults):
    faults.hold(18)
    with Run(job, "replicas.params=2", env=faults.env) as run:
        run.until_step(17)
        for process in [*run.descendants(), run.process]:
            process.terminate()
        run.finish(143)
    assert (run.summary["state"], run.summary["steps"], run.checkpoints) == ("stopped", 17, [17, 10])


def test_a_trainer_that_cannot_start_again_ends_the_job_after_a_checkpoint(job, faults):
    (job.parent / "sizes.py").write_text("WIDTH = 37")
    with (job.parent / "recipes.py").open("a") as recipe:
        recipe.write("import sizes\n")
    faults.hold(18)
    with Run(job, env=faults.env) as run:
        run.until_step(17)
        (job.parent / "sizes.py").write_text("WIDTH = 370")
        os.kill(run.members("trainer")[0].pid, signal.SIGKILL)
        run.finish(2)
    assert "sizes.py has changed" in run.output
    assert (run.summary["state"], run.checkpoints) == ("failed", [17, 10])


@pytest.mark.cold
def test_ctrl_c_while_the_services_start(job):
    with Run(job) as run:
        run.until(lambda: run.members("trainer"), "the start")
        family = run.descendants()
        run.process.send_signal(signal.SIGINT)
        run.finish(130)
    assert run.summary["state"] == "stopped"
    assert not any(map(is_running, family))
    assert "Traceback" not in run.output
