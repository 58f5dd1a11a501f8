"""The loader alone with Redis, and its command."""

import asyncio
import json
import subprocess
import sys

import pytest

from paceline.base.errors import InputError
from paceline.config.data_presets import PRESETS
from paceline.wire.messages.data import ReadRecords, Records, Survey, Surveyed
from tests.data.samples import as_csv, as_jsonl, documents, write, write_job

TEXTS = documents(50)


def command(*arguments):
    argv = [sys.executable, "-m", "paceline_loader", *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, encoding="utf-8")


async def test_it_answers_messages_fed_by_hand(tmp_path, bus, start_service):
    path = write(tmp_path / "a.jsonl", as_jsonl(TEXTS))
    start_service(
        "loader", write_job(tmp_path, path="a.jsonl", shuffle=False, buffer_size=30), "--member", "it"
    )
    await bus.send("it", Surveyed(listing={}))  # Not for a loader, which lives on.

    listing = (await bus.request("it", Survey(), Surveyed)).listing
    first = await bus.request("it", ReadRecords(), Records)
    second = await bus.request("it", ReadRecords(state=first.after), Records)
    assert listing["sources"][0]["files"][0]["path"] == path
    assert (first.records, second.records, second.after) == (TEXTS[:30], TEXTS[30:], None)
    with pytest.raises(InputError, match="there is no test data"):
        await bus.request("it", Survey(split="test"), Surveyed)


async def test_many_askers_at_once_are_all_answered(tmp_path, bus, start_service):
    write(tmp_path / "a.jsonl", as_jsonl(TEXTS))
    start_service("loader", write_job(tmp_path, path="a.jsonl"), "--member", "it")
    answers = await asyncio.gather(*(bus.request("it", Survey(), Surveyed, resend=0.05) for _ in range(20)))
    assert answers == [answers[0]] * 20


def test_read_prints_every_record_and_reports_the_bad_ones(tmp_path):
    done = command("read", write(tmp_path / "a.jsonl", as_jsonl([*TEXTS, ""]) + b"bad\n"))
    assert list(map(json.loads, done.stdout.splitlines())) == [{"text": text} for text in [*TEXTS, ""]]
    assert (done.returncode, "a.jsonl, line 52" in done.stderr) == (0, True)


def test_read_takes_a_columns_number_and_names_a_wrong_one(tmp_path):
    path = write(tmp_path / "a.csv", as_csv(TEXTS, header=False))
    assert len(command("read", path, "--text-column", 1).stdout.splitlines()) == 50
    refused = command("read", path)
    assert refused.returncode == 2
    assert "has no column 'text'" in refused.stderr
    assert "Traceback" not in refused.stderr


def test_datasets_lists_every_preset():
    said = command("datasets").stdout
    for name, preset in PRESETS.items():
        assert all(
            fact in said for fact in (name, preset.description, preset.size, preset.domain, preset.licence)
        )


def test_inspect_shows_what_a_job_will_see(tmp_path):
    write(tmp_path / "a.jsonl", as_jsonl(["one", "three", "seventeen"]) + b"bad\n")
    said = " ".join(
        command("inspect", write_job(tmp_path, path="a.jsonl", max_length=8, packing="pad")).stdout.split()
    )
    for fact in (
        "records 3",
        "bad records 1",
        "line 4",
        "3 to 9 tokens",
        "fill 75.0%",
        "cut tokens 2",
        "'⟦seventee⟧'",
        "⟦one«<|endoftext|>»⟧",
    ):
        assert fact in said
