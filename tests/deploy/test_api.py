"""The Python calls, on this machine."""

import asyncio

import pytest

import paceline
from paceline.checkpoint.launch_record import live_launch
from paceline.launch import local_run
from tests.system.harness import Results, wait_until


def test_a_program_submits_scales_stops_and_resumes(job, faults, reference):
    faults.hold(4)
    hooks = [f"launch.env.{name}={value}" for name, value in faults.env.items()]
    run = paceline.submit(job, *hooks)
    try:
        wait_until(lambda: run.status().step == 3, "step 3")
        assert (run.status().state, run.status().url[:17]) == ("running", "http://127.0.0.1:")
        with pytest.raises(paceline.InputError, match="already running"):
            paceline.submit(job)
        with pytest.raises(paceline.InputError, match="Did you mean 'trainer'"):
            run.scale(trainers=2)

        async def as_in_a_notebook():
            run.scale(loader=2)

        asyncio.run(as_in_a_notebook())
        wait_until(lambda: any(line.split()[2].startswith("loader-1") for line in run.logs()), "its log")
    finally:
        stopped = paceline.Run(job.parent / "run").stop()
    assert (stopped.state, stopped.step) == ("stopped", 3)
    assert paceline.submit(job).wait().summary["weights_sha256"] == reference.summary["weights_sha256"]
    Results(run.location).assert_equals(reference)


def test_mistakes_are_raised_to_the_caller(job):
    with pytest.raises(paceline.InputError, match=r"^data\.path.*missing\.txt|^[^:]*missing\.txt"):
        paceline.dry_run(job, "data.path=missing.txt")
    with pytest.raises(paceline.InputError, match="Did you mean 'slurm'"):
        paceline.submit(job, on="slurn")
    with pytest.raises(paceline.InputError, match="--listen is for plain machines"):
        paceline.submit(job, on="slurm", listen="127.0.0.1")
    with pytest.raises(paceline.InputError, match="each override as an argument"):
        paceline.submit(job, {"train.steps": 1})
    with pytest.raises(paceline.InputError, match="is not a run folder"):
        paceline.Run(job.parent)


def test_an_interrupted_submit_leaves_no_job_running(job, monkeypatch):
    def interrupt_once_it_runs(folder, pid):
        if live_launch(folder):
            raise KeyboardInterrupt

    monkeypatch.setattr(local_run, "_has_begun", interrupt_once_it_runs)
    with pytest.raises(KeyboardInterrupt):
        paceline.submit(job)
    assert paceline.Run(job.parent / "run").status().state == "stopped"


def test_an_error_crosses_whole_from_another_process(job):
    """What that process prints, even if it looks like an error, is no part of it."""
    recipe = 'import sys\nprint("error: a decoy", file=sys.stderr)\nraise ValueError("one\\nerror: two")\n'
    (job.parent / "broken.py").write_text(recipe)
    for call in (paceline.dry_run, paceline.submit):
        with pytest.raises(paceline.InputError, match=r"^model.recipe: .*ValueError: one\nerror: two$"):
            call(job, "model.recipe=broken.py:Tiny")


def test_a_check_that_crashes_shows_what_it_printed(job):
    (job.parent / "broken.py").write_text("import os\nos.write(2, b'out of luck')\nos._exit(3)\n")
    with pytest.raises(paceline.JobError, match="exited with status 3\nout of luck"):
        paceline.dry_run(job, "model.recipe=broken.py:Tiny")
