"""`async`, `geo` and `allreduce`: each batch counts once, and each mode is held against a plain loop."""

import copy
import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import tomli_w
import torch
from safetensors.torch import load_file

import paceline as library
from tests.system.harness import Results, Run, paceline, running, wait_until, write_job
from tests.system.recipes import Layers

RECORDS = 200


def write_tally(folder, recipe="Tally", **train):
    """Two epochs of 25 steps, each of two batches of four records."""
    (folder / "ids.csv").write_text("id,name\n" + "".join(f"{n},n{n}\n" for n in range(RECORDS)))
    shutil.copy(Path(__file__).with_name("recipes.py"), folder)
    data = {"kind": "table", "path": "ids.csv", "label": "id", "categorical": ["name"], "batch_size": 4}
    job = {
        "out": "run",
        "data": data | {"buffer_size": 20},
        "model": {"recipe": f"recipes.py:{recipe}"},
        "optimizer": {"name": "sgd", "lr": 1.0},
        "train": {"epochs": 2, "batches_per_step": 2, "threads": 1, "checkpoint_every": 10, **train},
        "replicas": {"trainer": 2, "params": 2},
    }
    (folder / "job.toml").write_text(tomli_w.dumps(job))
    return folder / "job.toml"


def weights_of(run, file="model.safetensors"):
    return load_file(Path(run.out, "model", file))


def assert_each_counted_twice(run):
    """Once in each epoch, as half of a step."""
    dense, rows = weights_of(run)["dense.weight"], weights_of(run, "tables/rows.safetensors")["weights"]
    assert dense[::43][:RECORDS].flatten().tolist() == rows.flatten().tolist() == [1] * RECORDS
    assert [line["step"] for line in run.metrics] == list(range(1, 51))
    assert run.summary["batches"] == run.metrics[-1]["batches"] == 100


@pytest.mark.parametrize(
    ("mode", "transport"),
    [("async", "auto"), ("async", "bus"), ("geo", "tcp"), ("geo", "bus"), ("sync", "auto")],
)
def test_each_batch_counts_once_through_kills(tmp_path, faults, mode, transport):
    faults.at("mid_step", 4, "SIGKILL", "trainer")
    faults.at("mid_push", 12, "SIGKILL", "trainer")
    faults.at("between_updates", 23, "SIGKILL", "coordinator")
    faults.at("mid_step", 36, "SIGKILL", "params")
    job = write_tally(tmp_path, mode=mode, local_steps=7, delta_dtype="bfloat16", max_staleness=5)
    with Run(job, f"transport={transport}", env=faults.env) as run:
        run.finish()
    assert len(faults.fired()) == run.summary["restarts"] == 4
    assert_each_counted_twice(run)


def test_a_group_forms_again_after_a_kill_a_freeze_and_a_resize(tmp_path, faults):
    faults.at("mid_step", 14, "SIGKILL", "trainer")
    faults.at("mid_step", 25, "SIGSTOP", "trainer")
    faults.hold(30)
    with Run(write_tally(tmp_path, mode="allreduce"), env=faults.env) as run:
        run.until(
            lambda: "1 trainers form the group" in run.output and len(faults.fired()) == 2, "the freeze"
        )
        run.until_step(29)
        os.kill(faults.fired()[1][0], signal.SIGCONT)
        run.until_ready("trainer", 2)
        faults.hold(45)
        run.until(
            lambda: run.step >= 44 and "2 trainers" in run.output.rpartition("is silent")[2], "its return"
        )
        paceline("scale", run.out, "trainer=1")
        run.until(lambda: run.members("trainer", "leaving"), "one was leaving")
        faults.hold(None)
        run.finish()
    assert_each_counted_twice(run)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_group_outlives_a_rank_its_coordinator_and_a_shard(tmp_path, faults, parallel):
    faults.at("mid_step", 4, "SIGKILL", "trainer")
    faults.at("mid_step", 18, "SIGKILL", "coordinator")
    faults.at("mid_step", 36, "SIGKILL", "params")
    with Run(write_tally(tmp_path, "Counted", mode="allreduce", parallel=parallel), env=faults.env) as run:
        run.finish()
    assert len(faults.fired()) == run.summary["restarts"] == 3
    logs = "".join(path.read_text() for path in Path(run.out, "logs").glob("trainer-*.log"))
    assert max(re.findall(r"(\d) earlier models", logs)) in "12"  # The export's, and one in a collective.
    assert_each_counted_twice(run)


def test_staleness_is_bounded_and_reported(tmp_path, faults):
    faults.hold(1)
    faults.at("mid_step", 10, 0.05)
    with Run(
        write_tally(tmp_path, mode="async", max_staleness=2), "replicas.trainer=3", env=faults.env
    ) as run:
        run.until_ready("trainer", 3)
        faults.hold(None)
        run.finish()
    assert 0 < max(line["staleness"] for line in run.metrics) <= 2
    assert_each_counted_twice(run)


def plain_parts(job):
    torch.manual_seed(7)
    return Layers(), Layers().build(), library.Loader.from_job(job)


def take_step(recipe, model, optimizer, batches, lr):
    for batch in batches:
        (recipe.loss(model, batch) * recipe.weight(batch) / sum(map(recipe.weight, batches))).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.param_groups[0]["lr"] = lr
    optimizer.step()
    optimizer.zero_grad()


def write_layers(folder, steps, name="adam", **train):
    keys = ("weight_decay", "schedule", "decay_steps", "min_lr_ratio")
    optimizer = {"name": name, **dict.fromkeys(keys)}
    return write_job(folder, steps, model={"recipe": "recipes.py:Layers"}, optimizer=optimizer, train=train)


def lr_of(step):
    return 0.01 * min(step / 5, 1)


def assert_close(run, model):
    torch.testing.assert_close(weights_of(run), dict(model.state_dict()), rtol=1e-3, atol=2e-4)


def test_async_with_no_staleness_is_a_plain_loop_over_single_batches(tmp_path):
    job = write_layers(tmp_path, 12, mode="async", max_staleness=0)
    paceline("run", job, "replicas.trainer=2", "replicas.params=2")
    recipe, model, loader = plain_parts(job)
    optimizer = torch.optim.Adam(model.parameters())
    for number in range(36):
        take_step(recipe, model, optimizer, [loader.get_batch()], lr_of(number // 3 + 1) / 3)
    assert_close(run := Results(tmp_path / "run"), model)
    assert sorted(path.name for path in Path(run.out, "samples").iterdir())[-1] == "step-00000012.txt"


@pytest.mark.parametrize("outer", [{"outer": "average"}, {"outer": "nesterov"}])
def test_geo_is_a_plain_loop_of_local_steps(tmp_path, outer):
    """One trainer does every run, and so has the one inner optimizer."""
    job = write_layers(tmp_path, 14, mode="geo", local_steps=6, **outer)
    paceline("run", job, "replicas.params=2")
    recipe, shared, loader = plain_parts(job)
    local = copy.deepcopy(shared)
    inner = torch.optim.Adam(local.parameters())
    settings = {"lr": 0.7, "momentum": 0.9, "nesterov": True} if outer["outer"] == "nesterov" else {"lr": 1}
    optimizer = torch.optim.SGD(shared.parameters(), **settings)
    for steps in (range(1, 7), range(7, 13), range(13, 15)):
        runs = [[loader.get_batch() for _ in steps] for _ in range(3)]
        weights = [sum(map(recipe.weight, run)) for run in runs]
        for run, weight in zip(runs, weights, strict=True):
            local.load_state_dict(shared.state_dict())
            for step, batch in zip(steps, run, strict=True):
                take_step(recipe, local, inner, [batch], lr_of(step))
            for start, end in zip(shared.parameters(), local.parameters(), strict=True):
                start.grad = (start - end).detach() * weight / sum(weights) + (
                    0 if start.grad is None else start.grad
                )
        optimizer.step()
        optimizer.zero_grad()
    assert_close(run := Results(tmp_path / "run"), shared)
    assert [line["step"] for line in run.metrics if "validation_loss" in line] == [12, 14]
    assert [step for step, *_ in json.loads(Path(run.out, "spans.json").read_text())["ends"]] == [6, 12, 14]


def test_a_checkpoint_moves_from_sync_through_ddp_and_fsdp_and_back(tmp_path):
    job = write_layers(tmp_path, 4, micro_batch_size=3)
    paceline("run", job, "replicas.params=2")
    paceline("run", job, "train.steps=8", "train.mode=allreduce", "replicas.trainer=2")
    output = paceline(
        "run", job, "train.steps=12", "train.mode=allreduce", "train.parallel=fsdp", "replicas.trainer=2"
    )
    assert "2 trainers form the group, under FSDP" in output
    recipe, model, loader = plain_parts(job)
    optimizer, run = torch.optim.Adam(model.parameters()), Results(tmp_path / "run")

    def catch_up(steps):
        for step in steps:
            take_step(recipe, model, optimizer, [loader.get_batch() for _ in range(3)], lr_of(step))
        assert_close(run, model)

    catch_up(range(1, 13))
    assert float(Path(run.out, "model/sum.txt").read_text()) == pytest.approx(
        model[0].weight.sum().item(), abs=0.1
    )
    batches = list(library.Loader.from_job(job, split="validation"))
    total = sum(recipe.loss(model, batch).item() * recipe.weight(batch) for batch in batches)
    assert run.summary["validation"]["loss"] == pytest.approx(
        total / sum(map(recipe.weight, batches)), rel=1e-4
    )
    paceline("run", job, "train.steps=16")
    catch_up(range(13, 17))


def test_an_optimizer_of_whole_tensors_has_the_same_bits_on_shards_and_on_ranks(tmp_path):
    job = write_layers(tmp_path, 6, name="adafactor")
    paceline("run", job, "out=shards", "replicas.params=3")
    paceline("run", job, "train.steps=2", "replicas.params=2")
    paceline("run", job, "train.steps=4", "train.mode=allreduce", "train.parallel=fsdp", "replicas.trainer=2")
    paceline("run", job, "train.mode=allreduce", "replicas.trainer=2")
    assert (
        Results(tmp_path / "run").summary["weights_sha256"]
        == Results(tmp_path / "shards").summary["weights_sha256"]
    )
    recipe, model, loader = plain_parts(job)
    optimizer = torch.optim.Adafactor(model.parameters())
    for step in range(1, 7):
        take_step(recipe, model, optimizer, [loader.get_batch() for _ in range(3)], lr_of(step))
    assert_close(Results(tmp_path / "run"), model)


def test_the_group_forms_under_torchrun(tmp_path):
    job = write_tally(tmp_path, mode="allreduce")
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    with Run(job, "replicas.trainer=0", "replicas.params=1") as run:
        run.until_ready("coordinator", 1)
        with running([*torchrun, "-m", "paceline_trainer", "serve", job]) as ranks:
            run.finish()
            wait_until(lambda: ranks.poll() is not None, "torchrun had ended")
    assert ranks.returncode == 0
    assert "2 trainers form the group" in run.output
    assert "1 trainers" not in run.output
    assert_each_counted_twice(run)


@pytest.mark.parametrize("mode", ["sync", "allreduce"])
def test_each_of_several_losses_trains_its_own_optimizer(tmp_path, mode):
    job = write_tally(tmp_path, "Rivals", mode=mode, steps=5)
    paceline("run", job, "optimizer.lr=0.1", 'optimizer.right={name="adam", lr=0.05}', "replicas.params=1")
    torch.manual_seed(0)
    scale, right = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    optimizers = torch.optim.SGD(scale.parameters(), lr=0.1), torch.optim.Adam(right.parameters(), lr=0.05)
    run, rows = Results(tmp_path / "run"), []
    for line in run.metrics:
        value = right(scale(1 + (row := torch.zeros(1, requires_grad=True))))
        losses = (value - 1).square().mean(), (value + 1).square().mean()
        assert [line["left_loss"], line["right_loss"]] == pytest.approx(
            [each.item() for each in losses], rel=1e-4
        )
        losses[0].backward(inputs=[row, *scale.parameters()], retain_graph=True)
        losses[1].backward(inputs=list(right.parameters()))
        rows += [-row.grad.item() / 8] * 8
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    saved = weights_of(run, "tables/rows.safetensors")["weights"].flatten().tolist()
    assert len(rows) == 40
    assert sorted(saved) == pytest.approx(sorted(rows), rel=1e-3)


def test_the_test_split_is_evaluated_once_at_the_end(tmp_path):
    job = write_layers(tmp_path, 20, mode="geo", local_steps=5)
    paceline("run", job, "data.test=valid.txt")
    run = Results(tmp_path / "run")
    assert run.summary["test"] == run.summary["validation"]
    assert [line["step"] for line in run.metrics if "test_loss" in line] == [20]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_with_no_gpu_is_refused_before_anything_starts(job):
    assert 'Set it to "auto" or "cpu"' in paceline("run", job, "train.device=cuda", status=2)
    assert not (job.parent / "run").exists()


@pytest.mark.cold
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_on_a_gpu_sync_repeats_its_bits_and_every_mode_learns(tmp_path):
    job, runs = write_layers(tmp_path, 20, device="cuda", precision="bfloat16", local_steps=5), []
    settings = ["replicas.trainer=1", "replicas.trainer=2", "train.mode=async", "train.mode=geo"]
    for number, setting in enumerate([*settings, "train.mode=allreduce"]):
        paceline("run", job, setting, f"out=run-{number}")
        runs.append(Results(tmp_path / f"run-{number}"))
        assert runs[-1].metrics[-1]["loss"] < runs[-1].metrics[0]["loss"] - 1
    runs[1].assert_equals(runs[0])
