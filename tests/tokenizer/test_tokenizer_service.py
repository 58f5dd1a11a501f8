"""The tokenizer alone with Redis, and its command."""

import json
import subprocess
import sys

import pytest

from paceline.base.errors import JobError
from paceline.data.feed.store import CHUNKS
from paceline.data.text.vocabulary import load_vocabulary
from paceline.wire.messages.data import Encoded, EncodeRecords
from tests.data.samples import write_job


def command(*arguments, stdin=""):
    argv = [sys.executable, "-m", "paceline_tokenizer", *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, encoding="utf-8", input=stdin)


async def test_it_answers_texts_with_arrays_and_needs_no_data(tmp_path, bus, start_service):
    job = write_job(tmp_path, path="elsewhere.txt", max_length=4, packing="pad", shuffle=False)
    start_service("tokenizer", job, "--member", "it")
    with pytest.raises(JobError):
        await bus.request("it", EncodeRecords(records=[7]), Encoded)
    for stream in ("it", CHUNKS):
        arrays = (await bus.request(stream, EncodeRecords(records=["ab", "c"]), Encoded)).arrays
        assert arrays["labels"].to_numpy().tolist() == [[97, 98, 256, -100], [99, 256, -100, -100]]


def test_encode_and_decode():
    ids = command("encode", "Hello world", "--tokenizer", "openai-community/gpt2").stdout
    assert json.loads(ids) == [15496, 995]
    assert command("decode", "--tokenizer", "openai-community/gpt2", stdin=ids).stdout == "Hello world\n"
    refused = command("decode", 104, 257)
    assert (refused.returncode, "ids are 0 to 256" in refused.stderr) == (2, True)


def test_train_learns_the_vocabulary_that_its_job_names(tmp_path):
    job = write_job(tmp_path, preset="dummy", max_samples=500, tokenizer="own/tokenizer.json")
    assert command("train", job, "--out", tmp_path / "own", "--vocab-size", 400).returncode == 0
    vocabulary, text = load_vocabulary(str(tmp_path / "own")), "The quick rider follows the old road 道"
    assert vocabulary.size == 400
    assert len(vocabulary.encode(text)) < len(text) / 2
    assert vocabulary.decode(vocabulary.encode(text)) == text


def test_train_replaces_a_vocabulary_only_when_asked(tmp_path):
    job, own = write_job(tmp_path, preset="dummy"), tmp_path / "tokenizer.json"
    own.write_text("mine")
    arguments = ["train", job, "--out", own, "--vocab-size", "260"]
    refused = subprocess.run([sys.executable, "-m", "paceline_tokenizer", *arguments], capture_output=True)
    assert (refused.returncode, own.read_text()) == (2, "mine")
    command(*arguments, "--overwrite")
    assert load_vocabulary(str(own)).size == 260
