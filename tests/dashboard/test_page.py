"""The dashboard of live jobs, in a real browser."""

import json
import os
import re
import signal
import socket
from urllib.parse import urlsplit
from urllib.request import urlopen

import pytest
from playwright.sync_api import expect

from paceline.checkpoint.run_folder import Summary
from paceline.config.train import TrainConfig
from paceline.dashboard.overview import read_overview
from paceline.dashboard.throughput import Throughput
from tests.dashboard.browser import opened, traces
from tests.dashboard.runs import line_of, served_page, viewer, write_run
from tests.scripts.harness import python
from tests.system.faults import Faults
from tests.system.harness import Run, is_running, paceline, wait_until, write_job

LOGGING_SCRIPT = """
import torch, paceline

model, loader = torch.nn.Linear(3, 1), torch.utils.data.DataLoader(torch.ones(40, 3))
for step in paceline.Training(loader, batches_per_step=2, model=model, out="run").steps(epochs=1):
    for batch in step:
        (loss := model(batch).square().mean()).backward()
        step.log(loss=loss, largest_input=batch.max())
"""
WANTED = "fetch('api/v1/overview').then((r) => r.json()).then((o) => o.stages[2].wanted)"


def drawn_step(page):
    return max((trace["x"][-1] for trace in traces(page, "loss", "loss") if trace["x"]), default=0)


def until_event_shown(run, page, words):
    run.until(lambda: words in str(traces(page, "loss", "events")), f"an event said {words!r}")


def kill(run, service):
    victim = run.until(lambda: run.members(service, "ready"), f"a {service} was ready")[0]
    os.kill(victim.pid, signal.SIGKILL)
    return f"{victim.id} was killed by SIGKILL"


def stuck_browser(url):
    """It asks for far more than its socket can hold, and never reads."""
    stuck = socket.create_connection(("127.0.0.1", urlsplit(url).port))
    for path in ["/static/plotly.min.js"] * 5 + ["/api/v1/curves"] * 20:
        stuck.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    return stuck


def test_a_live_job_from_its_first_step_to_the_stop_button(tmp_path, browser):
    (tmp_path / "pace").write_text("0.05")
    model = {"recipe": "recipes.py:Paced", "pace": str(tmp_path / "pace")}
    train = {"checkpoint_every": 10**6, "validate_every": 20}
    data = {"path": ["<i>.jsonl", "train-*.txt"], "shuffle": False}
    job = write_job(tmp_path, 10**6, model=model, train=train, data=data)
    (tmp_path / "<i>.jsonl").write_text('{"text": "a record that is sound"}\n' * 30 + "{broken\n")
    with Run(job, "watch.tensorboard=true") as run:
        link = run.until(lambda: re.search(r"dashboard: (\S+)", run.output), "the link was printed")[1]
        url, _, token = link.partition("/?token=")
        with opened(browser, link) as page, stuck_browser(url):
            first = run.until(lambda: drawn_step(page), "the curve began")
            run.until(lambda: drawn_step(page) > first, "the curve grew")
            assert page.url == f"{url}/"
            expect(page.locator("#bottleneck")).to_contain_text("The trainers are the bottleneck")
            expect(page.locator("#tables")).to_contain_text("dense parameters")
            expect(page.locator("#bad-records")).to_contain_text("<i>.jsonl line 31")
            check_the_commands(run, link, tmp_path / "trace.json")

            until_event_shown(run, page, kill(run, "trainer"))
            restarted = page.locator("#members tr", has_text="trainer-0").locator("td")
            expect(restarted.nth(4)).to_have_text("1")
            until_event_shown(run, page, "joined")

            before = run.checkpoints
            page.dblclick("#checkpoint", delay=100)
            expect(page.locator("#toast")).to_contain_text("is written")
            step = run.until(lambda: run.checkpoints != before and run.checkpoints[0], "a checkpoint came")
            until_event_shown(run, page, f"checkpoint of step {step} ")
            expect(page.locator("#checkpoints")).to_contain_text(f"step-{step:08}")

            page.click("#scale")
            page.fill("input[name=tokenizer]", "2")
            page.press("input[name=tokenizer]", "Enter")
            expect(page.locator("[data-service=tokenizer] h3")).to_contain_text("× 2")  # noqa: RUF001
            assert len(run.checkpoints) == len(before) + 1
            assert " 0 chunks/s" not in " " + page.locator("#pipeline").inner_text().replace("\n", " ")

            kill(run, "params")
            expect(page.locator("#legend")).to_contain_text("rollback")
            until_event_shown(run, page, kill(run, "coordinator"))
            reached = drawn_step(page)
            run.until(lambda: drawn_step(page) > reached, "the curve grew under a new coordinator")

            page.evaluate("sessionStorage.clear()")
            page.click("#stop")
            page.click("#stop-dialog .primary")
            expect(page.locator("#wrong-token")).to_be_hidden()
            page.fill("#token", "guess")
            page.click("#token-dialog .primary")
            expect(page.locator("#wrong-token")).to_be_visible()
            page.fill("#token", link)
            page.click("#token-dialog .primary")
            run.finish()
            expect(page.locator("#state")).to_have_text("stopped")
            resume = f"checkpoint of step {run.checkpoints[0]:,} with paceline run {run.out}/job.toml"
            expect(page.locator("#banner")).to_contain_text(resume)
            expect(page.locator("#figures")).not_to_contain_text("Time left")
    assert run.summary["state"] == "stopped"
    assert run.folder.files.names("tensorboard")
    assert not [
        path
        for path in (tmp_path / "run").rglob("*")
        if path.is_file() and token.encode() in path.read_bytes()
    ]


def check_the_commands(run, link, trace):
    url = link.partition("/?")[0]
    wait_until(lambda: "The trainers are the bottleneck" in paceline("status", run.out), "status named it")
    assert f"dashboard: {link}" in paceline("status", run.out)
    assert json.loads(paceline("status", run.out, "--json"))["dashboard"] == url
    assert re.search(r"^paceline_step [1-9]", urlopen(f"{url}/metrics").read().decode(), re.M)
    run.until_step(4)
    paceline("trace", run.out, "--steps", 3, "--to", trace)
    spans = [
        (each["cat"], each["name"]) for each in json.loads(trace.read_text())["traceEvents"] if "cat" in each
    ]
    assert {("trainer", "compute"), ("trainer", "push"), ("params", "apply")} <= set(spans)
    assert len([name for kind, name in spans if kind == "steps"]) == 3


def test_a_tab_follows_a_run_through_an_interruption_a_failure_and_its_end(tmp_path, browser):
    faults = Faults(tmp_path / "faults")
    (pace := tmp_path / "pace").write_text("0")
    job = write_job(
        tmp_path, model={"recipe": "recipes.py:Paced", "pace": str(pace)}, train={"mode": "allreduce"}
    )
    faults.hold(15)
    with Run(job, env=faults.env) as run:
        link = run.until(lambda: re.search(r"dashboard: (\S+)", run.output), "the link was printed")[1]
        with opened(browser, link) as page:
            expect(page.locator("#figures")).to_contain_text("Step14")
            expect(page.locator("#pipeline")).to_contain_text("3 waves a step")
            run.until(lambda: run.checkpoints and read_overview(run.folder).step == 14, "all was written")
            family = run.descendants()
            for trainer in ("2", "1"):  # The second while the new trainer may still be starting.
                page.click("#scale")
                page.fill("input[name=trainer]", trainer)
                page.press("input[name=trainer]", "Enter")
                run.until(lambda asked=int(trainer): run.launch.replicas["trainer"] == asked, "it scaled")
                wait_until(lambda asked=int(trainer): page.evaluate(WANTED) == asked, "the page had it")
                page.wait_for_event("requestfinished", lambda request: "overview" in request.url)
            family += run.descendants()
            run.process.kill()
            wait_until(lambda: not any(map(is_running, family)), "its processes had gone")
            run.process.wait()
            assert "interrupted at step 14, and resumes from step 10" in paceline("status", run.out)
            with viewer(run.out) as url, opened(browser, url) as other:
                expect(other.locator("#state")).to_have_text("interrupted")
                expect(other.locator("#banner")).to_contain_text("resumes from the checkpoint of step 10")

            pace.write_text("0.1")
            with Run(job) as failing:
                expect(page.locator("#state")).to_have_text("running")
                page.evaluate("Object.defineProperty(document, 'hidden', {value: true, configurable: true})")
                pace.write_text("slow")
                failing.finish(1)
            expect(page.locator("#state")).to_have_text("failed")
            expect(page.locator("#banner strong")).to_contain_text(
                "ValueError: could not convert string to float"
            )
            expect(page.locator("#banner pre")).to_contain_text("Traceback (most recent call last)")
            expect(page.locator("#figures")).to_contain_text("Validation loss")

            pace.write_text("0.03")
            page.evaluate("delete document.hidden")
            paceline("run", job)
            expect(page.locator("#banner")).to_have_text("It finished at step 40.")


def test_a_hidden_tab_that_first_reaches_the_server_after_the_end_shows_it(tmp_path, browser):
    folder = write_run(tmp_path / "run", [line_of(1)])
    with served_page(folder, presence_seconds=0) as (url, _), opened(browser, url) as page:
        wait_until(lambda: drawn_step(page) == 1, "the curve was drawn")
        page.evaluate("Object.defineProperty(document, 'hidden', {value: true})")
        page.wait_for_event("requestfinished", lambda request: "presence" in request.url)
        folder.write_summary(Summary(state="failed", steps=1, error="it broke"))
        expect(page.locator("#state")).to_have_text("failed")


@pytest.mark.parametrize(("mode", "is_in_a_store"), [("async", False), ("geo", False), ("sync", True)])
def test_the_other_modes_and_a_folder_in_an_object_store(tmp_path, browser, request, mode, is_in_a_store):
    (pace := tmp_path / "pace").write_text("0.02")
    job = write_job(
        tmp_path, 10**6, model={"recipe": "recipes.py:Paced", "pace": str(pace)}, train={"mode": mode}
    )
    out = f"{request.getfixturevalue('bucket')}/tiny" if is_in_a_store else None
    with Run(job, *["train.local_steps=5"] * (mode == "geo"), out=out) as run:
        link = run.until(lambda: re.search(r"dashboard: (\S+)", run.output), "the link was printed")[1]
        with opened(browser, link) as page:
            first = run.until(lambda: drawn_step(page), "the curve began")
            run.until(lambda: drawn_step(page) > first, "the curve grew")
            expect(page.locator("#state")).to_have_text("running")
            expect(page.locator("#members")).to_contain_text("trainer-0")
            page.click("#stop")
            page.click("#stop-dialog .primary")
            run.finish()
            expect(page.locator("#state")).to_have_text("stopped")
    with viewer(run.out) as url, opened(browser, url) as page:
        command = f"paceline run {run.out}/job.toml"
        expect(page.locator("#banner")).to_contain_text(f"of step {run.checkpoints[0]:,} with {command}")
        wait_until(lambda: drawn_step(page) == run.summary["steps"], "the whole curve was drawn")


def test_the_figures_that_a_script_logs(tmp_path, browser):
    (script := tmp_path / "train.py").write_text(LOGGING_SCRIPT)
    python(script, cwd=tmp_path)
    with viewer(tmp_path / "run") as url, opened(browser, url) as page:
        expect(page.locator("#banner")).to_have_text("It finished at step 20.")
        wait_until(lambda: drawn_step(page) == 20, "the whole curve was drawn")
        expect(page.locator("main")).to_contain_text(re.compile("largest input", re.IGNORECASE))


def test_a_fault_does_not_move_the_time_left():
    throughput = Throughput(TrainConfig(steps=100_000))
    for step in range(1, 31):
        throughput.observe(line_of(step, seconds=step / 10 + 60 * (step == 30)))
    assert throughput.seconds_left() == pytest.approx(9997)
