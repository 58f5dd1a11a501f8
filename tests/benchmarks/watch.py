"""What watching costs a job, and how quick the page is on a run of a million steps.

One job alternates between being watched and not. Watched, its coordinator asks every member for its usage,
every service's /metrics is scraped, and Chromium shows the page. The browser has the lowest priority, since
it stands for one on another machine; its own CPU time is reported beside. Spans are timed throughout.
"""

import math
import os
import secrets
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import mean, median, stdev
from urllib.request import urlopen

import psutil

from paceline.checkpoint.run_folder import RunFolder
from paceline.dashboard.overview import read_overview
from paceline.launch.redis_server import PrivateRedis
from paceline.service.spans import span
from tests.benchmarks.workload import write_job
from tests.dashboard.browser import CHROMIUM, MISSING, chromium, opened, traces
from tests.dashboard.runs import line_of, viewer, write_run
from tests.private_redis import running_redis
from tests.system.harness import Results, StepWatch, running, wait_until

ROUNDS = int(os.environ.get("ROUNDS", 14))
LONG_RUN = int(os.environ.get("STEPS", 1_000_000))
PHASE_SECONDS, WARM_UP = 5.0, 8
SERVICES = ("coordinator", "loader", "tokenizer", "params", "trainer", "trainer")

SWITCHED_COORDINATOR = """
import asyncio, os, sys
from paceline_coordinator.monitor import monitor
from paceline_coordinator import cli

switch, tick = sys.argv.pop(1), monitor.Monitor._tick
monitor.Monitor._tick = lambda self: asyncio.sleep(0) if os.path.exists(switch) else tick(self)
cli.main()
"""


def main():
    if not CHROMIUM:
        sys.exit(MISSING)
    with tempfile.TemporaryDirectory(prefix="paceline-bench-") as scratch, chromium() as browser:
        drivers = psutil.Process().children()
        long_run(browser, Path(scratch, "long"))
        with ExitStack() as stack:
            overhead(browser, drivers, Path(scratch), stack)


def long_run(browser, out):
    write_run(
        out, [line_of(step, 2 + math.sin(step) / 9 + 999 / (step + 299)) for step in range(1, LONG_RUN + 1)]
    )
    with viewer(out) as url:
        start = time.monotonic()
        with opened(browser, url) as page:
            wait_until(lambda: traces(page, "loss", "loss"), "the curve")
            first = time.monotonic() - start
        middle, curves = LONG_RUN // 2, f"{url}/api/v1/curves?points=500"
        whole, zoom = (answer_ms(curves + query) for query in ("", f"&first={middle}&last={middle + 500}"))
    size = (out / "metrics.jsonl").stat().st_size / 1e6
    print(f"A run of {LONG_RUN:,} steps, with {size:.0f} MB of metrics:")
    print(f"  from opening the page to the curves, the first time  {first:.1f} s")
    print(f"  the server's answer for the whole run {whole:.0f} ms, and for 500 steps of it {zoom:.0f} ms")


def answer_ms(url):
    return 1000 * median(timeit.repeat(lambda: urlopen(url).read(), number=1, repeat=9))


def overhead(browser, drivers, folder, stack):
    switch, out = folder / "unwatched", start_job(folder, stack)
    steps = StepWatch(out)
    wait_until(lambda: steps.poll() >= WARM_UP, "the warm-up")
    overview = read_overview(RunFolder(str(out)))
    page = stack.enter_context(opened(browser, overview.dashboard))
    scraped = [f"{member.http}/metrics" for member in overview.members]
    for url in scraped:
        urlopen(url).read()
    wait_until(lambda: traces(page, "loss", "loss"), "the curve")
    processes = [process for driver in drivers for process in driver.children(recursive=True)]
    for process in processes:
        give_way(process)

    def phase(is_watched):
        switch.unlink(missing_ok=True) if is_watched else switch.touch()
        page.evaluate(
            "value => Object.defineProperty(document, 'hidden', {value, configurable: true})", not is_watched
        )
        first, end = steps.poll(), time.monotonic() + PHASE_SECONDS
        for url in scraped if is_watched else ():
            urlopen(url).read()
        time.sleep(max(end - time.monotonic(), 0))
        return first, steps.poll()

    cpu = -cpu_seconds(processes)
    rounds = [{each: phase(each) for each in (turn % 2 == 0, turn % 2 == 1)} for turn in range(ROUNDS)]
    cpu += cpu_seconds(processes)
    drawn = traces(page, "loss", "loss")[0]["x"][-1]
    assert drawn > rounds[-2][True][0], "the page did not keep up"
    report(rounds, Results(out).metrics, cpu / (ROUNDS * PHASE_SECONDS))


def start_job(folder, stack):
    job, redis = write_job(folder), PrivateRedis(folder)
    stack.enter_context(running_redis(redis))
    environment = os.environ | {"PACELINE_REDIS_URL": redis.url, "PACELINE_SECRET": secrets.token_hex(16)}
    for name in SERVICES:
        is_switched = name == "coordinator"
        program = (
            ["-c", SWITCHED_COORDINATOR, folder / "unwatched"] if is_switched else ["-m", f"paceline_{name}"]
        )
        command = [sys.executable, *program, "serve", job, "--http", "127.0.0.1:0"]
        stack.enter_context(running(command, env=environment, stderr=subprocess.DEVNULL))
    return folder / "runs/job"


def give_way(process):
    """Linux may share the processors among sessions first, and the browser leads one of its own."""
    with suppress(psutil.Error, OSError):
        for thread in process.threads():
            os.setpriority(os.PRIO_PROCESS, thread.id, 19)
        if os.getsid(process.pid) == process.pid:
            Path(f"/proc/{process.pid}/autogroup").write_text("19")


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes if process.is_running())


def one_span():
    with span("benchmark", 1):
        pass


def report(rounds, lines, browser_cores):
    def step_seconds(first, last):
        return (lines[last - 1]["seconds"] - lines[first - 1]["seconds"]) / (last - first)

    watched, unwatched = ([step_seconds(*each[kind]) for each in rounds] for kind in (True, False))
    costs = [1 - without / with_it for with_it, without in zip(watched, unwatched, strict=True)]
    off, on, error = 1000 * mean(unwatched), 1000 * mean(watched), stdev(costs) / ROUNDS**0.5
    microseconds = 100 * timeit.timeit(one_span, number=10**4)
    print(f"A step, over {ROUNDS} pairs of {PHASE_SECONDS:.0f} s (mark: watching costs at most 2%):")
    print(f"  unwatched {off:.1f} ms, with metrics and an open page {on:.1f} ms")
    print(f"  throughput lost: {mean(costs):.1%}, with a standard error of {error:.1%}")
    print(f"  the browser took {browser_cores:.0%} of a core; a span takes {microseconds:.1f} µs")


if __name__ == "__main__":
    main()
