"""The record by which a server shows on the dashboard."""

import itertools
import shutil
import threading
from pathlib import Path

import pytest

from paceline.checkpoint.run_folder import RunFolder
from paceline.checkpoint.server_record import SERVERS, ServerRecord, server_records
from paceline_server import recorder
from paceline_server.recorder import recording
from tests.dashboard.runs import pin
from tests.system.harness import wait_until

URL = "http://127.0.0.1:8000"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "_LOOK_SECONDS", 0.01)
    return pin(RunFolder(str(tmp_path / "run")))


def test_it_is_renewed_and_clears_away_those_of_dead_servers(folder, monkeypatch):
    monkeypatch.setattr(recorder, "RENEW_SECONDS", 0)
    ServerRecord(host="elsewhere", pid=1, started=0, renewed=0, url=URL).write(folder)
    folder.files.write(f"{SERVERS}/damaged.json", b"{")
    with recording(folder, URL, lambda: 7):
        wait_until(lambda: [each.step for each in server_records(folder)] == [7], "only its own was there")
        (first,) = server_records(folder)
        wait_until(lambda: server_records(folder)[0].renewed > first.renewed, "it was renewed")
    wait_until(lambda: not server_records(folder), "it was removed")


def test_a_folder_that_takes_no_record_costs_one_log_line(folder, caplog):
    folder.files.write(SERVERS, b"in the way, since permissions would not stop root")
    steps = itertools.count()
    seen = []
    with recording(folder, URL, lambda: seen.append(step := next(steps)) or step):
        wait_until(lambda: len(seen) > 10, "it had tried several times")
    assert caplog.text.count("the dashboard cannot show this server") == 1
    assert not server_records(folder)


def test_a_folder_that_hangs_does_not_keep_the_server_from_leaving(folder, monkeypatch):
    entered, released = threading.Event(), threading.Event()
    monkeypatch.setattr(recorder, "_REMOVAL_SECONDS", 0)
    monkeypatch.setattr(ServerRecord, "write", lambda *_: (entered.set(), released.wait()))
    with recording(folder, URL, lambda: 7):
        entered.wait()
    released.set()


def test_a_deleted_run_folder_is_not_made_anew(folder, monkeypatch):
    shutil.rmtree(folder.location)
    monkeypatch.setattr(folder.files, "exists", lambda _: True)  # It went just after the check.
    ServerRecord.of_this_process(url=URL).write(folder)
    assert not Path(folder.location).exists()


def test_a_record_in_an_object_store(bucket):
    folder, record = RunFolder(f"{bucket}/run"), ServerRecord.of_this_process(url=URL, step=3)
    record.write(folder)
    assert not server_records(folder)
    record.write(pin(folder))
    assert server_records(folder) == [record]
