"""The reference pages' snippets, each with the files and names that it takes for granted."""

import importlib
import re
import shlex
import sqlite3
import tomllib
from contextlib import closing
from pathlib import Path

import pytest
import tomli_w
import torch
import zstandard

import paceline
from paceline.config.load import load_any_job
from tests.manual.test_pages import PAGES, ROOT
from tests.recipes.samples import write_pictures

LEAST_JOB = {"data": {"path": "text.txt"}, "model": {"recipe": "mine.py:Mine"}, "train": {"steps": 1}}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def blocks(language, pages=PAGES):
    pattern = rf"```{language}\n(.*?)```"
    return [block for page in pages for block in re.findall(pattern, page.read_text(), re.DOTALL)]


def snippet(page, words, language="python"):
    (found,) = (block for block in blocks(language, [ROOT / page]) if words in block)
    return found


def run(page, words, **given):
    exec(snippet(page, words), names := {"paceline": paceline, "torch": torch, **given})
    return names


def test_every_job_file_loads():
    for block in blocks("toml"):
        values = tomllib.loads(block)
        Path("job.toml").write_text(tomli_w.dumps(values if "script" in values else LEAST_JOB | values))
        assert load_any_job("job.toml"), block


def test_every_command_is_understood():
    commands = re.findall(r"^(paceline[\w-]*) ([^\[\n]*)$", "".join(blocks("sh")), re.MULTILINE)
    assert len(commands) > 30
    for program, line in commands:
        app = importlib.import_module(f"paceline_{program.partition('-')[2] or 'launcher'}.cli").app
        words = shlex.split(re.split(r" [&|>]", line)[0], comments=True)
        assert app.parse_args(words, exit_on_error=False)[0] != app.help_print, line


def test_loaders():
    Path("corpus").mkdir()
    Path("corpus/a.jsonl").write_bytes(lines := b'{"text": "A short document."}\n' * 2000)
    Path("corpus/a.jsonl.zst").write_bytes(zstandard.compress(lines))
    assert run("README.md", "Loader")["batch"]["input_ids"].shape[1] == 512
    names = run("docs/data.md", "Loader")
    with names["loader"] as loader:
        assert loader.state_dict() == names["state"]


def test_a_bag():
    Path("films.csv").write_text("genres\nAction|Crime\nDrama\n")
    with paceline.Loader("films.csv", kind="table", multi_valued=["genres"]) as loader:
        pooled = run("docs/images-and-tables.md", "EmbeddingBag", batch=loader.get_batch())["pooled"]
    assert pooled.shape == (2, 1, 16)


def test_a_source():
    Path("notes.py").write_text(snippet("docs/images-and-tables.md", "class Notes"))
    with closing(sqlite3.connect(database := str(Path("notes.db").absolute()))) as notes:
        notes.executescript("CREATE TABLE notes (id, body); INSERT INTO notes VALUES (1, 'a'), (5, 'b')")
    with paceline.Loader("notes.py:Notes", source_options={"database": database}, packing="pad") as loader:
        assert sorted(bytes(loader.get_batch()["input_ids"][:, 0].tolist())) == list(b"ab")


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_dataset():
    Path("photos").mkdir()
    write_pictures(Path("photos/train"), 6)
    assert len(run("docs/images-and-tables.md", "DataLoader")["batch"]["images"]) == 6


class MyModel(torch.nn.Module):
    def __init__(self, items):
        super().__init__()
        self.items, self.head = items, torch.nn.Linear(2, 1)

    def forward(self, keys):
        return self.head(self.items(keys)).sum()


def test_a_rule_and_a_loop():
    Path("my_rules.py").write_text("import paceline\n" + snippet("docs/sparse-tables.md", "class Momentum"))
    rule, keys = "my_rules.py:Momentum", torch.tensor([3, 4])
    with paceline.LocalCluster(rules=[rule]) as cluster, paceline.ParamClient(cluster.url) as client:
        settings = {"dim": 2, "init": "zeros", "optimizer": rule, "options": {"momentum": 0.9}}
        client.create_sparse_table("items", **settings).result()
        run("docs/sparse-tables.md", "EmbeddingOptimizer", client=client, MyModel=MyModel, batch=keys)
        assert client.pull_sparse("items", keys).result().all()
