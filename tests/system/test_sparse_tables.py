"""Jobs on tables of data, whose models have sparse tables."""

import hashlib
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import torch
from safetensors.numpy import load_file

import paceline as library
from paceline.config.table import TableConfig
from paceline.tables.sparse.table import SparseTable
from tests.system.conftest import shared_run
from tests.system.harness import Results, Run, paceline
from tests.system.recipes import Bags

TESTS = Path(__file__).parents[1]


def write_clicks(path, rows, seed, first_user=0):
    """A click is likelier for some users, some items and a low price."""
    rng, lines = random.Random(seed), ["clicked,user,item,tags,price"]
    for _ in range(rows):
        user, item, price = first_user + int(rng.paretovariate(0.3)), rng.randrange(30), rng.random()
        tags = "|".join(rng.sample("abcdefg", rng.randrange(3)))
        clicked = user % 3 + item % 4 - price + rng.gauss(0, 0.5) > 2
        lines.append(f"{clicked:d},{user},{item},{tags},{price if rng.random() < 0.9 else ''}")
    path.write_text("\n".join(lines) + "\n")


def write_job(folder, **sections):
    """Its table admits, evicts and shrinks."""
    folder.mkdir(exist_ok=True)
    write_clicks(folder / "train.csv", 5000, 0)
    write_clicks(folder / "valid.csv", 500, 1)
    for source in ("system/recipes.py", "tables/sparse/rules.py"):
        shutil.copy(TESTS / source, folder)
    columns = {
        "label": "clicked",
        "categorical": ["user", "item"],
        "multi_valued": ["tags"],
        "numeric": ["price"],
    }
    files = {"kind": "table", "path": "train.csv", "validation": "valid.csv"}
    table = {"dim": 5, "admission": 2, "max_rows": 512, "shrink_every": 7, "shrink_threshold": 0.1}
    job = {
        "seed": 3,
        "out": "run",
        "data": {**files, **columns, "batch_size": 48, "buffer_size": 100},
        "model": {"recipe": "ctr", "hidden": [8], "dropout": 0.1},
        "optimizer": {"name": "adam", "lr": 0.01, "clip_norm": 0.3, "warmup_steps": 4},
        "tables": {"features": table},
        "train": {"steps": 40, "batches_per_step": 3, "threads": 1, "checkpoint_every": 10},
        "replicas": {"trainer": 1},
    }
    (folder / "job.toml").write_text(tomli_w.dumps(job | sections))
    return folder / "job.toml"


def rows_of(path):
    tensors = load_file(path)
    return dict(zip(tensors["keys"].tolist(), tensors["weights"].tolist(), strict=True))


@pytest.fixture(scope="session")
def yesterday(tmp_path_factory):
    return shared_run(tmp_path_factory, "clicks", write_job)


def test_ctr_has_the_same_weights_under_allreduce_through_faults(tmp_path, faults, yesterday):
    faults.at("mid_collective", 5, "SIGKILL", "trainer")
    faults.at("between_updates", 14, "SIGKILL", "coordinator")
    faults.at("mid_step", 25, "SIGKILL", "params")
    overrides = ("train.mode=allreduce", "replicas.params=2", "replicas.trainer=2")
    with Run(write_job(tmp_path), *overrides, env=faults.env) as run:
        run.finish().assert_equals(yesterday)
    assert len(faults.fired()) == 3
    assert run.output.count("resuming from the checkpoint") == 1


@pytest.mark.parametrize(("transport", "shards"), [("auto", 2), ("bus", 3)])
def test_ctr_has_the_same_weights_through_faults_on_any_shards(
    tmp_path, faults, yesterday, transport, shards
):
    faults.at("mid_push", 5, "SIGKILL", "trainer")
    faults.at("mid_step", 8, "SIGKILL", "tokenizer")
    faults.at("mid_step", 11, "SIGKILL", "loader")
    faults.at("between_updates", 14, "SIGKILL", "coordinator")
    faults.at("mid_step", 18, "SIGSTOP", "trainer")
    faults.at("mid_checkpoint", 20, "SIGKILL", "params")
    faults.at("mid_step", 33, "SIGKILL", "redis")
    faults.hold(37)
    overrides = (f"transport={transport}", f"replicas.params={shards}", "replicas.trainer=2")
    with Run(write_job(tmp_path), *overrides, env=faults.env) as run:
        faults.play(run)
        paceline("scale", run.out, "params=1")
        faults.hold(None)
        run.finish().assert_equals(yesterday)
    assert run.summary["restarts"] == 6


def test_predictions_give_the_validation_figures_with_or_without_labels(tmp_path, yesterday):
    lines = Path(yesterday.out).with_name("valid.csv").read_text().splitlines()
    labels = np.array([int(line[0]) for line in lines[1:]])
    (tmp_path / "new.csv").write_text("\n".join(line.partition(",")[2] for line in lines))
    chances = np.array(paceline("predict", yesterday.out, tmp_path / "new.csv").split(), float)
    auc = (chances[labels == 1][:, None] > chances[labels == 0]).mean()
    loss = -np.log(np.where(labels, chances, 1 - chances)).mean()
    assert yesterday.summary["validation"] == pytest.approx({"auc": auc, "loss": loss}, abs=1e-4)
    assert auc > 0.85

    (tmp_path / "bad.csv").write_text("user,item,tags,price\n1,2,a,cheap\n")
    assert "bad.csv" in paceline("predict", yesterday.out, tmp_path / "bad.csv", status=2)


def test_the_hash_covers_the_tables_and_any_checkpoint_exports_them(tmp_path, yesterday):
    files = ("model.safetensors", "tables/features.safetensors")
    content = b"".join(Path(yesterday.out, "model", name).read_bytes() for name in files)
    assert hashlib.sha256(content).hexdigest() == yesterday.summary["weights_sha256"]
    paceline("export", yesterday.out, "--to", tmp_path)
    assert b"".join((tmp_path / name).read_bytes() for name in files) == content


def test_tables_are_exported_from_the_step_of_the_model(tmp_path):
    best = ["train.validate_every=5", "train.keep_best=loss", "train.best_is=highest", "train.steps=20"]
    paceline("run", write_job(tmp_path), *best)
    assert Results(run := tmp_path / "run").summary["best_step"] < 20
    assert rows_of(paceline("export", run, "--tables").strip()) == rows_of(
        run / "model/tables/features.safetensors"
    )


def test_the_daily_routine(tmp_path, yesterday):
    job = write_job(tmp_path)
    write_clicks(tmp_path / "today.csv", 1000, 2, first_user=10**6)
    paceline("run", job, "data.path=today.csv", f"train.init_from={yesterday.out}", "train.steps=15")
    delta = paceline("export", tmp_path / "run", "--tables", "--since", yesterday.out).strip()

    before, after = (
        rows_of(Path(run, "model/tables/features.safetensors")) for run in (yesterday.out, tmp_path / "run")
    )
    changed, deleted = rows_of(delta), load_file(delta)["deleted"].tolist()
    assert {key: row for key, row in before.items() if key not in deleted} | changed == after
    assert deleted and changed.keys() - before.keys() and after.keys() - changed.keys()


def test_init_writes_a_job_that_runs(tmp_path):
    paceline("init", "ctr", cwd=tmp_path)
    write_clicks(tmp_path / "train.csv", 2000, 0)
    assert "validation auc" in paceline("run", "job.toml", "replicas.trainer=1", cwd=tmp_path)


def test_a_job_matches_a_plain_loop_over_torch_embeddings(tmp_path):
    tables = {
        "ids": {"optimizer": "adagrad", "lr": 0.1},
        "rare": {"optimizer": "rules.py:Momentum", "lr": 0.2},
    }
    tables["rare"]["options"] = {"momentum": 0.0}
    optimizer = {"name": "sgd", "lr": 0.05, "clip_norm": 0.5, "warmup_steps": 4}
    job = write_job(tmp_path, model={"recipe": "recipes.py:Bags"}, optimizer=optimizer, tables=tables)
    paceline("run", job, "train.steps=12", "replicas.params=2")

    loader = library.Loader.from_job(job)
    batches = [loader.get_batch() for _ in range(36)]
    known = torch.cat([batch[name].flatten() for batch in batches for name in ("keys", "bag_keys")]).unique()
    config = TableConfig(dim=4, init="normal", init_scale=1.0, seed=3)
    ids, rare = (
        torch.from_numpy(
            SparseTable(name, config).pull(known.numpy().view(np.uint64), "initial")
        ).requires_grad_()
        for name in tables
    )
    torch.manual_seed(3)
    model = torch.nn.Module()
    model.head = torch.nn.Linear(4, 1)
    model.one, model.rare = (
        lambda keys, rows=rows: rows[torch.searchsorted(known, keys.contiguous())] for rows in (ids, rare)
    )
    model.many = lambda keys, starts: torch.nn.functional.embedding_bag(
        torch.searchsorted(known, keys), ids, starts
    )
    optimizers = [
        torch.optim.Adagrad([ids], lr=0.1),
        torch.optim.SGD([rare], lr=0.2),
        torch.optim.SGD(model.parameters(), lr=0.05),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(each, lambda done: min(done + 1, 4) / 4) for each in optimizers
    ]
    norms = []
    for step in range(12):
        for batch in batches[3 * step : 3 * step + 3]:
            (Bags().loss(model, batch) / 3).backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_([ids, rare, *model.parameters()], 0.5)))
        for each, schedule in zip(optimizers, schedules, strict=True):
            each.step()
            each.zero_grad()
            schedule.step()

    assert [line["gradient_norm"] for line in Results(tmp_path / "run").metrics] == pytest.approx(
        norms, rel=1e-3
    )
    assert max(norms) > 0.5
    for name, rows in {"ids": ids, "rare": rare}.items():
        saved = load_file(tmp_path / f"run/model/tables/{name}.safetensors")
        expected = rows.detach()[torch.searchsorted(known, torch.from_numpy(saved["keys"]))]
        np.testing.assert_allclose(saved["weights"], expected, rtol=1e-3, atol=1e-4)


def test_a_full_table_ends_the_job_and_a_higher_limit_lets_it_go_on(tmp_path, yesterday):
    job = write_job(tmp_path)
    output = paceline("run", job, "tables.features.max_bytes=20000", "train.checkpoint_every=1", status=1)
    assert "Raise max_bytes" in output
    assert Results(tmp_path / "run").checkpoints
    assert "tables.features.lr" in paceline("run", job, "tables.features.lr=1.0", status=2)
    paceline("run", job)
    Results(tmp_path / "run").assert_equals(yesterday)


@pytest.mark.parametrize(
    ("override", "status", "message"),
    [
        ("tables.features.admision=2", 2, "Did you mean 'admission'"),
        ("tables.feature.dim=2", 2, "Did you mean 'features'"),
        ("tables.features.optimizer=absent.py:Rule", 2, "there is no file"),
        ('tables.features={optimizer="rules.py:Momentum", options={fail=true}}', 1, "the rule gave up"),
    ],
)
def test_mistakes(tmp_path, override, status, message):
    assert message in paceline("run", write_job(tmp_path), override, status=status)
    summary = tmp_path / "run/summary.json"
    assert not summary.exists() or json.loads(summary.read_text())["restarts"] == 0


def test_the_final_figures_cover_a_whole_split(tmp_path):
    (tmp_path / "a.csv").write_text("y,x\n" + "0,a\n" * 1000 + "1,a\n" * 250)
    data = {
        "kind": "table",
        "path": "a.csv",
        "test": "b.csv",
        "label": "y",
        "categorical": ["x"],
        "batch_size": 1,
    }
    shutil.copy(tmp_path / "a.csv", tmp_path / "b.csv")
    job = write_job(tmp_path, data=data, model={"recipe": "recipes.py:Counting"}, tables={})
    paceline("run", job, "train.steps=1")
    assert Results(tmp_path / "run").summary["test"]["late"] == pytest.approx(0.2)
    assert "late 0.2000" in paceline("eval", tmp_path / "run")
