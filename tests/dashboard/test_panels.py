"""What the page's panels say of a written run folder, in a real browser."""

import socket
import time

from playwright.sync_api import expect

from paceline.checkpoint.checks_record import Checks, Disagreement
from paceline.checkpoint.deltas import DeltaManifest
from paceline.checkpoint.run_folder import RunFolder, Summary
from paceline.checkpoint.server_record import ServerRecord
from paceline.checkpoint.store import CheckpointId
from paceline.config.train import TrainConfig
from paceline.dashboard.overview import ServiceView
from tests.dashboard.browser import opened
from tests.dashboard.runs import pin, served_page, write_launch, write_overview

TRACEBACK = 'Traceback (most recent call last):\n  File "recipes.py", line 3, in loss\nValueError: no loss'
WIDTHS = """(element) => ["iiii", "MMMM"].map((text) => {
    const probe = element.appendChild(Object.assign(document.createElement("span"), {textContent: text}));
    const width = probe.offsetWidth;
    probe.remove();
    return width;
})"""


def test_a_stream_with_copies_and_servers(tmp_path, browser):
    folder = pin(RunFolder(str(tmp_path / "run")))
    write_launch(folder, replicas={"trainer": 3, "params": 2})
    stages = [ServiceView(service=name, replicas=2, unit="steps") for name in ("trainer", "params")]
    write_overview(folder, step=1300, stages=stages, copies=2, records=45_600, seconds_behind=75)
    manifest = DeltaManifest(step=1200, version="b", bases=("a",), files=())
    folder.deltas.commit(CheckpointId(1200, 1), manifest)
    folder.files.write("deltas/step-00001300-gen-1/being-written.bin", b"")
    servers = [
        ServerRecord.of_this_process(url=f"http://127.0.0.1:{port}", step=step)
        for port, step in {8001: 1100, 8002: None, 8003: 5, 8004: 6}.items()
    ]
    servers[2] = servers[2].model_copy(update={"started": 0.0})
    servers[3] = servers[3].model_copy(update={"host": "elsewhere", "renewed": time.time() - 60})

    with served_page(folder) as (url, _), opened(browser, url) as page:
        for figure in ("Records45.6K", "Behind the stream1m 15s", "Ready for serversstep 1,200"):
            expect(page.locator("#figures")).to_contain_text(figure)
        expect(page.locator("#figures")).not_to_contain_text("Time left")
        expect(page.locator("#pipeline h2")).to_contain_text("sync mode, 2 copies of each shard")
        expect(page.locator("#pipeline h3 small")).to_have_text(["× 2, 3 asked for", "× 2"])  # noqa: RUF001
        expect(page.locator("#servers")).to_be_hidden()

        for server in servers:
            server.write(folder)
        host = socket.gethostname()
        expect(page.locator("#servers tbody tr")).to_have_text(
            [f"http://127.0.0.1:8001{host}step 1,100", f"http://127.0.0.1:8002{host}nothing yet"]
        )


def test_audits_and_a_failure(tmp_path, browser):
    folder = RunFolder(str(tmp_path / "run"))
    write_launch(folder)
    write_overview(folder, audited_batches=1)
    with served_page(folder) as (url, _), opened(browser, url) as page:
        expect(page.locator("#audits")).to_have_text("Audits1 batch computed againNo disagreement.")

        found = Disagreement(
            member="trainer-1", host="node7", batch=4100, step=1025, back_to=1000, generation=1
        )
        folder.write_checks(Checks(disagreements=(found,)))
        summary = Summary(state="failed", audited_batches=1500, error=f"trainer-0 failed:\n{TRACEBACK}")
        folder.write_summary(folder.with_findings(summary, TrainConfig(steps=1)))
        expect(page.locator("#audits h2")).to_contain_text("1,500 batches computed again")
        expect(page.locator("#audits td")).to_have_text(["trainer-1", "node7", "4,100", "1,000"])

        expect(page.locator("#banner > :first-child")).to_have_text("trainer-0 failed: ValueError: no loss")
        expect(page.locator("#banner > pre:last-child")).to_have_text(TRACEBACK)
        narrow, wide = page.locator("#banner pre").evaluate(WIDTHS)
        assert narrow == wide > 0
