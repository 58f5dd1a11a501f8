"""The recommender's loop on MovieLens: copies, a record's way to a prediction, and the server under load.

The peer is a plain aiohttp handler that encodes each request's record and calls the same model on it alone.
"""

import argparse
import asyncio
import json
import os
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, suppress
from itertools import cycle, islice
from pathlib import Path

import psutil
import redis
import tomli_w
import torch
import uvloop
from aiohttp import web

import paceline as api
from paceline.data.chunk import Chunk
from paceline.launch.redis_server import PrivateRedis, private_folder
from tests.chaos.copies import logged, steps_made_again
from tests.manual.test_tutorials import follow_stream
from tests.private_redis import running_redis
from tests.server.harness import Server, free_port, rows_of, send, serving
from tests.system.harness import Results, Run, StepWatch, paceline, running

COLUMNS = {"kind": "table", "label": "liked", "categorical": ["user", "movie"], "multi_valued": ["genres"]}


def write_job(folder, data, **train):
    folder.mkdir()
    job = {"out": "run", "data": COLUMNS | {"batch_size": 256} | data, "model": {"recipe": "ctr"}}
    job |= {"train": {"batches_per_step": 2, "threads": 1} | train, "replicas": {"trainer": 1}}
    (folder / "job.toml").write_text(tomli_w.dumps(job))
    return folder / "job.toml"


def plain_server(run, port):
    trained = api.load_model(run)
    predictor, restored = trained._predictor, trained._restored
    torch.set_num_threads(1)

    async def predict(request):
        rows, _ = predictor._encoder.encode(Chunk(predictor.read((await request.json())["records"]), 0))
        batch = {name: torch.from_numpy(each) for name, each in predictor._kind.collate(rows).items()}
        with torch.no_grad():
            predictions = restored.recipe.predict(trained.model, batch).tolist()
        return web.json_response({"step": trained.step, "predictions": predictions})

    async def health(_):
        return web.json_response({"step": trained.step})

    (app := web.Application()).add_routes([web.post("/predict", predict), web.get("/healthz", health)])
    web.run_app(app, host="127.0.0.1", port=port, access_log=None, print=None, loop=uvloop.new_event_loop())


async def load(server, rows, callers, is_over, pause=0.0):
    """(seconds, row's number, answer) for each request, from a client that costs little."""
    bodies, results = [json.dumps({"records": [row]}).encode() for row in rows], []

    async def call(first):
        reader, writer = await asyncio.open_connection("127.0.0.1", server.url.rpartition(":")[2])
        for number in islice(cycle(range(len(rows))), first, None):
            began, body = time.perf_counter(), bodies[number]
            writer.write(
                b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s"
                % (len(body), body)
            )
            head = await reader.readuntil(b"\r\n\r\n")
            answer = await reader.readexactly(int(head.partition(b"Content-Length: ")[2].partition(b"\r")[0]))
            assert head.startswith(b"HTTP/1.1 200"), answer
            results.append((time.perf_counter() - began, number, answer))
            if is_over():
                return writer.close()
            if pause:
                await asyncio.sleep(pause)
        return None

    await asyncio.gather(*(call(7 * each) for each in range(callers)))
    return results


def for_seconds(seconds):
    end = time.monotonic() + seconds
    return lambda: time.monotonic() > end


def copies(folder, data):
    job, times, stalls = (
        write_job(folder, {"path": str(data / "train.csv")}, steps=600),
        defaultdict(list),
        [],
    )
    for turn in range(3):
        for count in (1, 2):
            paceline("run", job, f"replicas.copies={count}", f"out={turn}-{count}")
            lines = Results(folder / f"{turn}-{count}").metrics
            times[count].append((lines[-1]["seconds"] - lines[100]["seconds"]) / (len(lines) - 101))
    one, two = (1000 * statistics.median(times[count]) for count in (1, 2))
    print(f"A step: {one:.1f} ms with one copy, {two:.1f} ms with two: {two / one:.2f}x (mark 1.3)")
    with Run(job, "replicas.copies=2", "train.steps=1000000") as run:
        watch, logs = StepWatch(run.out), Path(run.out, "logs")
        for _ in range(3):
            run.until(
                lambda: watch.poll() > 50 and "every shard" in logged(logs, "every shard|going on")[-1],
                "copies",
            )
            psutil.Process(min(run.members("params"), key=lambda each: each.pid).pid).kill()
            began, step = time.monotonic(), watch.poll() + 3
            while watch.poll() < step:
                time.sleep(0.005)
            stalls.append(time.monotonic() - began)
        assert not steps_made_again(logs)
    print(f"From a copy's death to the third step after it: {statistics.median(stalls):.2f} s (mark 1)")


def following(folder, rows, url):
    client, done = redis.Redis.from_url(url), threading.Event()

    def produce():
        source = cycle(rows)
        while not done.wait(0.1):
            send(client, "live", islice(source, 100))

    with Run(write_job(folder, {"stream": "live", "stream_url": url}), "replicas.copies=2") as run:
        send(client, "live", rows[:5120])
        run.until_step(10)
        with serving(run.out) as server:
            server.until_step(10)
            delays = [freshness(server, client, f"new-{number}", rows[0]) for number in range(7)]
            print(f"XADD to prediction: {statistics.median(delays):.2f} s, most {max(delays):.2f} (mark 5)")
            (producer := threading.Thread(target=produce)).start()
            try:
                times = [each[0] for each in uvloop.run(load(server, rows[:2000], 1, for_seconds(15), 0.003))]
                middle, high = (1000 * statistics.quantiles(times, n=100)[at] for at in (49, 98))
                print(f"One record, while following: median {middle:.1f} ms, p99 {high:.1f} (mark 10)")
                under_kills(run, server, rows[:50])
            finally:
                done.set()
                producer.join()
            paceline("stop", run.out)
            against_plain(run, server, rows[:2000])


def freshness(server, client, user, row):
    """Until a new user's prediction parts from an unknown one's. The record is alone in its step."""
    began = time.monotonic()
    client.xadd("live", row | {"user": user})
    while len(set(server.predict([row | {"user": each} for each in (user, "unknown")])["predictions"])) == 1:
        time.sleep(0.01)
    return time.monotonic() - began


def under_kills(run, server, rows):
    def kill():
        for service in ("params", "trainer", "coordinator", "loader", "tokenizer", "redis") * 2:
            run.until_step(len(run.metrics) + 4)
            run.until(
                lambda: "every shard" in logged(Path(run.out, "logs"), "every shard|going on")[-1], "copies"
            )
            with suppress(psutil.NoSuchProcess):
                psutil.Process(run.members(service)[0].pid).kill()
        run.until_step(len(run.metrics) + 4)

    with ThreadPoolExecutor(1) as pool:
        results = uvloop.run(load(server, rows, 16, (killing := pool.submit(kill)).done, 0.01))
    killing.result()
    seen = defaultdict(set)
    for _, number, answer in results:
        seen[json.loads(answer)["step"], number].add(answer)
    assert {len(each) for each in seen.values()} == {1} and not steps_made_again(Path(run.out, "logs"))
    steps = len({step for step, _ in seen})
    print(f"Through 12 kills: {len(results):,} answers from {steps} steps, none failed or mixed")


def against_plain(run, server, rows):
    command = [sys.executable, "-m", __spec__.name, "--data=.", "--plain", run.out, port := free_port()]
    with running(command) as process:
        (plain := Server(process, port)).until_step(1)
        server.until_step(len(run.metrics))
        rates = [
            len(uvloop.run(load(each, rows, 64, for_seconds(4)))) / 4
            for _ in range(3)
            for each in (server, plain)
        ]
    own, other = statistics.median(rates[::2]), statistics.median(rates[1::2])
    print(f"64 callers: {own:,.0f} requests/s, the plain handler {other:,.0f}: {own / other:.1f}x (mark 3)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with MovieLens's train.csv")
    parser.add_argument("--plain", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.plain:
        return plain_server(options.plain[0], int(options.plain[1]))
    data, source = options.data.absolute(), PrivateRedis(home := private_folder())
    with tempfile.TemporaryDirectory(prefix="paceline-bench-") as scratch, running_redis(source):
        copies(Path(scratch, "copies"), data)
        following(Path(scratch, "following"), rows_of(data / "train.csv"), source.url)
        os.environ["PACELINE_REDIS_URL"] = source.url
        with chdir(scratch):
            answer, _, run = follow_stream((data / "train.csv").read_text())
            figures = json.loads(paceline("eval", run.out, data / "valid.csv", "--json"))["file"]
        print(f"The tutorial: {answer}; AUC {figures['auc']:.3f} on the held-out ratings")
    return shutil.rmtree(home)


if __name__ == "__main__":
    main()
