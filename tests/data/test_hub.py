"""Hub datasets and presets, against a loopback server that answers as the hub does."""

import gzip

import pytest
import zstandard
from huggingface_hub import constants

from paceline.base.errors import InputError, PacelineError
from paceline.config.data_presets import PRESETS
from paceline.data.listing.list_files import list_files
from paceline.data.preflight import check_data
from paceline.data.text.vocabulary import load_vocabulary
from paceline.storage import remote
from paceline.storage.model_files import read_from_hub
from tests.data.samples import as_csv, as_jsonl, as_parquet, read, settings, write
from tests.data.servers import COMMIT, FileHandler, HubHandler, serving


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(HubHandler) as hub, serving() as hub.store:
        hub.repositories = {}
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield hub


def holding(*paths):
    """Files whose one record is their own path."""
    writers = {
        "parquet": as_parquet,
        "gz": lambda texts: gzip.compress(as_jsonl(texts)),
        "zst": lambda texts: zstandard.compress(as_jsonl(texts)),
        "csv": as_csv,
    }
    files = {path: writers.get(path.rpartition(".")[2], as_jsonl)([path]) for path in paths}
    return {"README.md": b"# A card", ".gitattributes": b"*", **files}


@pytest.mark.parametrize(
    "name", [name for name, preset in PRESETS.items() if preset.repository and name != "oscar"]
)
def test_every_preset_reads_the_files_of_each_split(hub, name):
    preset = PRESETS[name]
    paths = {
        split: glob.replace("**", "data").replace("*", "00000-of-00001")
        for split, glob in preset.files.items()
    }
    hub.repositories[preset.repository] = {"files": holding(*paths.values(), "other/train.jsonl")}
    assert {split: read(split=split, preset=name) for split in paths} == {
        s: [path] for s, path in paths.items()
    }
    assert settings(preset=name).max_length == preset.max_length


def test_oscar_is_read_as_its_repository_lays_it_out(hub):
    record = zstandard.compress(b'{"content": "hello", "warc_headers": {}, "metadata": {}}\n')
    files = {f"{code}_meta/{code}_meta_part_1.jsonl.zst": record for code in ("en", "fr")}
    hub.repositories["oscar-corpus/OSCAR-2301"] = {"files": {**files, "en_meta/checksum.sha256": b"0"}}
    assert read(preset="oscar") == read(mix=[{"preset": "oscar"}]) == ["hello"]


def test_presets_answer_to_other_spellings_and_dummy_needs_no_hub():
    assert settings(preset="WikiText_2", max_length=64) == settings(preset="wikitext", max_length=64)
    train, validation = read(preset="dummy"), read(split="validation", preset="dummy")
    assert (len(train), len(validation)) == (16_000, 1000)
    assert train[:1000] != validation


def test_subsets_and_splits_follow_the_card(hub):
    english = [{"split": "train_sft", "path": "en/a-*"}, {"split": "held", "path": ["en/b.jsonl"]}]
    configs = [{"config_name": "en", "data_files": english}, {"config_name": "fr", "data_files": "fr/*.csv"}]
    files = holding("en/a-10.parquet", "en/a-9.parquet", "en/b.jsonl", "fr/c.csv")
    hub.repositories["me/set"] = {"files": files, "card": {"configs": configs}}

    assert read(dataset="me/set", subset="fr") == ["fr/c.csv"]
    assert read(dataset="me/set", subset="en", split="validation", validation_split="held") == ["en/b.jsonl"]
    listing = list_files(settings(dataset="me/set", subset="en", split="train_sft"), "train")
    pinned = [file["path"] for file in listing["sources"][0]["files"]]
    assert pinned == [f"hf://datasets/me/set@{COMMIT}/en/a-{number}.parquet" for number in (9, 10)]
    with pytest.raises(InputError, match=r"needs a subset\. Set one of: en, fr"):
        read(dataset="me/set")
    with pytest.raises(InputError, match=r"no split 'train'\. Choose from: train_sft, held"):
        read(dataset="me/set", subset="en")


def test_without_a_card_names_decide_and_urls_choose_freely(hub):
    hub.repositories["me/set"] = {"files": holding("data/train-1.jsonl", "data/dev.jsonl", "contest.jsonl")}
    hub.repositories["me/flat"] = {"files": holding("all.csv")}
    assert read(dataset="me/set") == ["data/train-1.jsonl"]
    assert read(dataset="me/set", split="validation") == ["data/dev.jsonl"]
    assert read(dataset="me/flat") == read("hf://datasets/me/flat") == ["all.csv"]
    assert read("hf://datasets/me/set/data") == ["data/train-1.jsonl"]
    assert (
        read("hf://datasets/me/set@main/*.jsonl")
        == read("hf://datasets/me/set/contest.jsonl")
        == ["contest.jsonl"]
    )


def test_a_gated_a_missing_and_a_script_dataset_say_what_to_do(hub, monkeypatch):
    hub.repositories["me/gated"] = {"files": holding("train.jsonl"), "gated": True}
    hub.repositories["me/script"] = {"files": {"script.py": b"raise"}}
    with pytest.raises(InputError, match=r"me/gated is gated.*HF_TOKEN"):
        read(dataset="me/gated")
    with pytest.raises(InputError, match="the hub has no dataset 'me/absent'"):
        read(dataset="me/absent")
    with pytest.raises(InputError, match="needs a script"):
        read(dataset="me/script")

    monkeypatch.setenv("HF_TOKEN", "hf_test")
    assert read(dataset="me/gated") == ["train.jsonl"]
    assert set(hub.store.tokens) == {None}


def test_each_file_costs_one_resolve_and_the_first_look_only_a_few(hub):
    hub.repositories["me/many"] = {"files": holding(*(f"train-{number}.jsonl.gz" for number in range(30)))}
    check_data(settings(dataset="me/many", batch_size=1, max_length=8), 0)
    assert sum("/resolve/" in path for path in hub.asked) <= 4
    assert len(read(dataset="me/many")) == 30
    assert sum("/resolve/" in path for path in hub.asked) == 30


def test_a_busy_hub_is_not_taken_for_a_tokenizer_that_has_no_settings(hub, monkeypatch, tmp_path):
    class Models(FileHandler):
        def do_HEAD(self):
            is_busy = self.path.endswith("tokenizer_config.json")
            self.answer(503 if is_busy else 404, **{} if is_busy else {"X-Error-Code": "EntryNotFound"})

    cache = tmp_path / "models--me--model"
    load_vocabulary("bytes").save(cache / "snapshots" / COMMIT)
    (cache / "snapshots" / COMMIT / "tokenizer_config.json").unlink()
    write(cache / "refs/main", COMMIT.encode())
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(remote, "TRIES", 2)
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    hub.RequestHandlerClass = Models
    with pytest.raises(PacelineError, match="503"):
        load_vocabulary("me/model")


def test_a_mirror_is_asked_once_for_a_file_that_it_lacks(hub, monkeypatch, tmp_path):
    class Mirror(FileHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.answer(404)

    asked, hub.RequestHandlerClass = [], Mirror
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    assert [read_from_hub("me/mirrored", "chat_template.jinja") for _ in range(3)] == [""] * 3
    assert len(asked) == 1
