"""`allreduce` ends with the bits of `sync`, on any number of trainers, and no fault costs a finished step."""

import os
import signal
from collections import Counter

import pytest

from tests.system.harness import Results, Run, paceline, write_job

ALLREDUCE = "train.mode=allreduce"
FSDP = (ALLREDUCE, "train.parallel=fsdp")


def assert_lost_no_step(run, faults, most_repeats):
    assert "resuming from" not in run.output and "starting from step 0" not in run.output
    computed = Counter(step for _, step in faults.computed())
    assert sum(count > 3 for count in computed.values()) <= most_repeats


@pytest.mark.parametrize(("trainers", "transport"), [(1, "auto"), (2, "tcp"), (3, "auto")])
def test_dropout_buffers_clipping_and_unused_parameters(job, reference, trainers, transport):
    output = paceline("run", job, ALLREDUCE, f"replicas.trainer={trainers}", f"transport={transport}")
    assert f"{trainers} trainers form the group" in output
    Results(job.parent / "run").assert_equals(reference)


@pytest.mark.parametrize(
    ("sections", "trainers"),
    [
        ({"train": {"batches_per_step": 7, "precision": "bfloat16"}}, 5),
        ({"model": {"recipe": "recipes.py:Layers"}, "train": {"micro_batch_size": 3, "threads": 2}}, 2),
        (
            {
                "optimizer": {"groups": [{"match": "?.0.weight", "name": "muon"}]},
                "model": {"recipe": "recipes.py:Layers"},
            },
            2,
        ),
    ],
    ids=["waves and bfloat16", "micro-batches and threads", "muon"],
)
def test_other_jobs_have_the_bits_of_sync(tmp_path, sections, trainers):
    job = write_job(tmp_path, 8, **sections)
    paceline("run", job, "out=sync")
    paceline("run", job, ALLREDUCE, f"replicas.trainer={trainers}")
    Results(tmp_path / "run").assert_equals(Results(tmp_path / "sync"))


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_deaths_cost_only_the_step_under_way(job, faults, reference, transport):
    deaths = {5: "mid_step", 12: "mid_collective", 19: "before_apply"}
    with Run(job, ALLREDUCE, "replicas.trainer=3", f"transport={transport}", env=faults.env) as run:
        for step, point in deaths.items():
            faults.hold(step + 3)
            faults.at(point, step, "SIGKILL", "trainer")
            faults.play(run)
            run.until_step(step + 2)
            run.until_ready("trainer", 3)
        faults.at("between_updates", 27, "SIGKILL", "coordinator")
        faults.at("mid_step", 34, "SIGKILL", "redis")
        faults.hold(None)
        run.finish().assert_equals(reference)
    assert len(faults.fired()) == run.summary["restarts"] == 5
    assert_lost_no_step(run, faults, most_repeats=8)


def test_a_frozen_rank_is_left_out_and_joins_again(job, faults, reference):
    faults.at("mid_collective", 5, "SIGSTOP", "trainer")
    faults.hold(15)
    with Run(job, ALLREDUCE, "replicas.trainer=2", env=faults.env) as run:
        run.until_step(14)
        os.kill(faults.fired()[0][0], signal.SIGCONT)
        run.until_ready("trainer", 2)
        faults.hold(25)
        run.until(lambda: "2 trainers" in run.output.rpartition("is silent")[2], "its return")
        faults.hold(None)
        run.finish().assert_equals(reference)
    assert_lost_no_step(run, faults, most_repeats=2)


def test_a_newcomer_outlives_the_peer_that_it_copies_from(job, faults, reference):
    faults.hold(13)
    faults.at("mid_copy", 1, "SIGKILL", "trainer")
    with Run(job, ALLREDUCE, "replicas.trainer=2", env=faults.env) as run:
        run.until_step(12)
        paceline("scale", run.out, "trainer=3")
        run.until_ready("trainer", 3)
        faults.hold(None)
        run.finish().assert_equals(reference)
    assert len(faults.fired()) == 1
    assert_lost_no_step(run, faults, most_repeats=3)


def test_the_last_trainer_hands_over_through_a_checkpoint_on_sigterm(job, faults, reference):
    faults.at("mid_step", 14, "SIGTERM", "trainer")
    with Run(job, ALLREDUCE, env=faults.env) as run:
        run.finish().assert_equals(reference)
    assert len(faults.fired()) == 1
    assert sum(count > 3 for count in Counter(step for _, step in faults.computed()).values()) <= 1


def test_an_optimizer_of_ones_own_keeps_its_state_from_shards_to_ranks(tmp_path):
    job = write_job(tmp_path, 12, optimizer={"name": "recipes.py:Lion", "sign": "soft"})
    paceline("run", job, "out=unbroken")
    paceline("run", job, "train.steps=5", "replicas.params=2")
    paceline("run", job, ALLREDUCE, "replicas.trainer=2")
    assert (
        Results(tmp_path / "run").summary["weights_sha256"]
        == Results(tmp_path / "unbroken").summary["weights_sha256"]
    )


def test_the_loss_scale_of_float16_skips_overflows_and_outlasts_a_resume(tmp_path):
    job = write_job(tmp_path, 14, model={"recipe": "recipes.py:Steep"}, train={"precision": "float16"})
    paceline("run", job, "out=unbroken")
    paceline("run", job, "train.steps=2", "replicas.params=2")
    paceline("run", job, ALLREDUCE, "replicas.trainer=2")
    run, unbroken = Results(tmp_path / "run"), Results(tmp_path / "unbroken")
    assert run.summary["weights_sha256"] == unbroken.summary["weights_sha256"]
    skipped = [line["gradient_norm"] is None for line in run.metrics]
    assert skipped[:3] == [True] * 3 and not skipped[-1]
    assert run.metrics[-1]["loss_scale"] == 2 ** (16 - sum(skipped))
    assert run.metrics[-1]["loss"] < 0.98 * run.metrics[0]["loss"]


def test_activation_checkpointing_changes_no_bit(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = {"recipe": "lm", "config": {"model_type": "llama", "attention_dropout": 0.1, **sizes}}
    job = write_job(tmp_path, 3, model=model)
    paceline("run", job, "out=plain")
    paceline("run", job, ALLREDUCE, "model.activation_checkpointing=true")
    assert (
        Results(tmp_path / "run").summary["weights_sha256"]
        == Results(tmp_path / "plain").summary["weights_sha256"]
    )


@pytest.mark.parametrize(
    ("sections", "trainers"),
    [
        ({"model": {"recipe": "recipes.py:Winding"}, "train": {"batches_per_step": 4}}, (1, 3)),
        ({"model": {"recipe": "recipes.py:Winding"}, "train": {"precision": "bfloat16", "threads": 2}}, (2,)),
        ({"model": {"recipe": "recipes.py:Layers"}, "train": {"micro_batch_size": 3}}, (2,)),
        ({"model": {"recipe": "recipes.py:TwoLosses"}, "optimizer": {"name": "recipes.py:Lion"}}, (2,)),
    ],
    ids=["winding paths", "bfloat16", "micro-batches", "two losses and an optimizer of one's own"],
)
def test_fsdp_has_the_bits_of_sync(tmp_path, sections, trainers):
    job = write_job(tmp_path, 6, **sections)
    paceline("run", job, "out=sync")
    for count in trainers:
        paceline("run", job, *FSDP, f"replicas.trainer={count}", f"out=run-{count}")
        Results(tmp_path / f"run-{count}").assert_equals(Results(tmp_path / "sync"))


COMPILED = """
import functools, os, pathlib, torch
from torch._dynamo.backends.debugging import aot_eager

def back_end(graph, inputs):
    pathlib.Path(__file__).with_name(f"compiled-{os.getpid()}").touch()
    return aot_eager(graph, inputs)

torch.compile = functools.partial(torch.compile, backend=back_end)
"""


def test_fsdp_trains_a_compiled_model(tmp_path):
    """Both passes are traced, but get no C++ kernels, since building those takes most of a minute."""
    job = write_job(tmp_path, 3, model={"recipe": "recipes.py:Layers"})
    with (tmp_path / "recipes.py").open("a") as recipes:
        recipes.write(COMPILED)
    paceline("run", job, "out=sync")
    paceline("run", job, *FSDP, "replicas.trainer=2", "train.compile=true")
    assert len(list(tmp_path.glob("compiled-*"))) == 2
    Results(tmp_path / "run").assert_equals(Results(tmp_path / "sync"))


def test_fsdp_keeps_the_bits_through_a_death_and_a_resize(job, faults, reference):
    faults.at("mid_collective", 14, "SIGKILL", "trainer")
    faults.hold(25)
    with Run(job, *FSDP, "replicas.trainer=3", env=faults.env) as run:
        run.until_step(24)
        paceline("scale", run.out, "trainer=2")
        faults.hold(None)
        run.finish().assert_equals(reference)
    assert len(faults.fired()) == 1
