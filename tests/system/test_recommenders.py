"""`ctr`'s options, and tables that start from something."""

import random

import numpy as np
from safetensors.numpy import load_file, save_file

import paceline as api
from tests.system.harness import Results, paceline
from tests.system.test_sparse_tables import write_job


def test_dcn_with_two_labels_weights_and_groups(tmp_path):
    rng = random.Random(0)
    pairs = [(rng.randrange(8), rng.randrange(8)) for _ in range(3000)]
    rows = (f"{(user + item) % 2},{item > 3:d},{1 + user % 2},{user},{item}\n" for user, item in pairs)
    (tmp_path / "a.csv").write_text("click,buy,w,user,item\n" + "".join(rows))
    data = {"kind": "table", "path": "a.csv", "validation": 0.1, "batch_size": 64, "weight_column": "w"}
    data |= {"label": ["click", "buy"], "categorical": ["user", "item"]}
    model = {"recipe": "ctr", "architecture": "dcn_v2", "hidden": [], "group": "user"}
    paceline(
        "run",
        write_job(tmp_path, data=data, model=model, tables={"features": {"optimizer": "ftrl", "l1": 1e-4}}),
    )
    figures = Results(tmp_path / "run").summary["validation"]
    assert min(figures[name] for name in ("click_auc", "buy_auc", "click_group_auc", "buy_group_auc")) > 0.95
    (both,) = api.load_model(tmp_path / "run").predict([{"user": 2, "item": 1}])
    assert both[0] > 0.5 > both[1]


def test_the_fields_of_libsvm_rows_are_found_and_kept(tmp_path):
    (tmp_path / "a.libsvm").write_text(
        "".join(f"{n % 2} {n % 2}:1 {2 + n % 3}:1 {5 + n % 7}:1\n" for n in range(99))
    )
    job = write_job(tmp_path, data={"kind": "table", "path": "a.libsvm"})
    for steps in (2, 3):
        paceline("run", job, f"train.steps={steps}")
    assert Results(tmp_path / "run").folder.read_any_job().data.multi_valued == ["field0", "field1", "field2"]
    assert len(paceline("predict", tmp_path / "run", input="1:1 2:1 5:1\n").split()) == 1


def test_given_embeddings_and_then_a_new_column(tmp_path):
    keys, weights = np.array([api.key("item", "given")]), np.arange(5, dtype=np.float32)[None]
    save_file({"keys": keys, "weights": weights}, tmp_path / "given.safetensors")
    job = write_job(tmp_path, tables={"features": {"dim": 5, "init_from": "given.safetensors"}})
    paceline("run", job, "train.steps=2", 'data.categorical=["user"]', "replicas.params=2")
    said = paceline(
        "run",
        write_job(tmp_path, tables={"features": {"dim": 5}}),
        "train.steps=2",
        "out=more",
        "train.init_from=run",
    )
    assert "the data has new columns, so these start anew: deep.0.weight" in said
    table = load_file(tmp_path / "more/model/tables/features.safetensors")
    assert np.array_equal(table["weights"][table["keys"] == keys[0]], weights)
