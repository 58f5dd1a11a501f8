"""A job's weights are those of plain PyTorch, and the same bits however the job is spread."""

import hashlib
import itertools
import math

import pytest
import torch
from safetensors.torch import load_file

import paceline as library
from tests.system.harness import Results, Run, paceline, write_job, write_llama_job
from tests.system.recipes import Tiny

CARRIERS = {"auto": "shared memory", "tcp": "direct TCP", "bus": "Redis streams"}


@pytest.mark.parametrize(
    ("trainers", "shards", "transport"),
    [(2, 1, "auto"), (3, 2, "auto"), (1, 2, "tcp"), (3, 1, "tcp"), (1, 1, "bus"), (2, 2, "bus")],
)
def test_replicas_and_transport_change_no_bit(job, faults, reference, trainers, shards, transport):
    faults.hold(1)
    overrides = [f"replicas.trainer={trainers}", f"replicas.params={shards}", f"transport={transport}"]
    with Run(
        job, *overrides, f"replicas.tokenizer={shards}", f"replicas.loader={shards}", env=faults.env
    ) as run:
        run.until_ready("trainer", trainers)
        faults.hold(None)
        run.finish().assert_equals(reference)
    assert len({pid for pid, _ in faults.computed()}) == trainers
    assert f"parameters travel by {CARRIERS[transport]}\n" in run.output


def test_transfers_beside_the_model_change_no_bit_through_kills(tmp_path, faults):
    paceline("run", job := write_llama_job(tmp_path), "out=calm")
    faults.at("mid_push", 3, "SIGKILL", "trainer")
    faults.at("mid_step", 6, "SIGKILL", "params")
    with Run(job, "transport=tcp", "replicas.trainer=2", "replicas.params=2", env=faults.env) as run:
        run.finish().assert_equals(Results(tmp_path / "calm"))
    assert len(faults.fired()) == 2


def test_another_seed_gives_other_weights(job, reference):
    paceline("run", job, "seed=8")
    assert Results(job.parent / "run").summary["weights_sha256"] != reference.summary["weights_sha256"]


def test_a_job_matches_a_plain_loop(tmp_path):
    groups = [{"match": "mix.*", "lr": 0.003}]
    job = write_job(tmp_path, steps=30, model={"dropout": 0.0}, optimizer={"groups": groups, "eps": 1e-5})
    paceline("run", job, "replicas.params=2")
    results = Results(tmp_path / "run")

    recipe = Tiny({"dropout": 0.0})
    torch.manual_seed(7)
    model = recipe.build()
    first = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    losses = train_plainly(recipe, model, library.Loader.from_job(job), steps=30)

    weights = load_file(tmp_path / "run/model/model.safetensors")
    torch.testing.assert_close(weights, dict(model.state_dict()), rtol=1e-3, atol=1e-4)
    assert [line["loss"] for line in results.metrics] == pytest.approx(losses, rel=1e-4)
    assert losses[-1] < losses[0] - 1
    unchanged = {name for name in first if torch.equal(first[name], weights[name])}
    assert unchanged == {"frozen.weight", "frozen.bias", "never.weight", "never.bias"}

    model.eval()
    batches = list(library.Loader.from_job(job, split="validation"))
    total = sum(recipe.loss(model, batch).item() * recipe.weight(batch) for batch in batches)
    assert results.summary["validation"]["loss"] == pytest.approx(
        total / sum(map(recipe.weight, batches)), rel=1e-3
    )


def train_plainly(recipe, model, loader, steps):
    groups = [
        {
            "params": [parameter],
            "lr": 0.003 if name.startswith("mix.") else 0.01,
            "weight_decay": 0.0 if name.endswith("bias") else 0.1,
        }
        for name, parameter in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, eps=1e-5)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda done: (done + 1) / 5 if done < 5 else 0.55 + 0.45 * math.cos(math.pi * (done - 5) / 35),
    )
    losses = []
    for _ in range(steps):
        batches = [loader.get_batch() for _ in range(3)]
        total = sum(map(recipe.weight, batches))
        losses.append(0.0)
        for index, batch in enumerate(batches):
            loss = recipe.loss(model, batch) * recipe.weight(batch) / total
            loss.backward()
            losses[-1] += loss.item()
            if index == 0:
                kept = [buffer.clone() for buffer in model.buffers()]
        for buffer, value in zip(model.buffers(), kept, strict=True):
            buffer.copy_(value)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return losses


def test_epochs_train_on_every_batch_once(tmp_path):
    job = write_job(tmp_path, train={"steps": None, "epochs": 2, "batches_per_step": 7})
    paceline("run", job)
    loader = library.Loader.from_job(job)
    batches = list(itertools.chain(loader, loader))
    results = Results(tmp_path / "run")
    assert (results.summary["batches"], results.summary["steps"]) == (
        len(batches),
        math.ceil(len(batches) / 7),
    )
    assert results.metrics[-1]["tokens"] == sum(int(batch["attention_mask"].sum()) for batch in batches)
    assert "already in epoch 2" in paceline("run", job, "train.epochs=1", status=2)
    assert results.metrics[-1]["validation_loss"] == results.summary["validation"]["loss"]


def test_the_run_folder(reference):
    files = reference.folder.files
    weights = files.read("model/model.safetensors")
    assert reference.summary["weights_sha256"] == hashlib.sha256(weights).hexdigest()
    assert files.read("model/width.txt") == b"37"
    assert (
        reference.summary.items()
        >= {"steps": 40, "batches": 120, "skipped_records": 0, "restarts": 0}.items()
    )
    assert reference.metrics[-1]["epoch"] == 1
    assert reference.summary["loss"] == reference.metrics[-1]["loss"]
    assert [line["step"] for line in reference.metrics if "validation_loss" in line] == [10, 20, 30, 40]
    assert reference.checkpoints == [40, 30, 20, 10]
    assert len(files.names("checkpoints")) == 4
    assert {"launcher.log", "coordinator-0.log", "trainer-0.log", "redis-0.log"} <= set(files.names("logs"))
