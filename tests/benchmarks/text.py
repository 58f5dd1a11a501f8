"""Text from file to packed batch: Paceline beside `datasets` and the bare engine, and at ten times the data.

    python -m tests.benchmarks.text --data DIR [--quick]

DIR holds real text, in .txt and .jsonl files at any depth. Its documents are repeated up to the size wanted.
Every measurement is a fresh process, the contestants take turns, and medians are printed. A rate counts
real tokens from the first batch on, so it leaves out start-up for everyone alike.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import psutil

from tests.benchmarks.peers import own_python
from tests.private_redis import running_redis

TOKENIZER = "openai-community/gpt2"
SETTINGS = {"tokenizer": TOKENIZER, "max_length": 512, "batch_size": 8}
PEER = "datasets>=5,<6"
COMPRESSED_FILES = 8
TEXTS_AT_ONCE = 1000
WARM_BATCHES = 640
"""Enough for a chunk of each lane, so that every rank has loaded its tokenizer."""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a folder of real text")
    parser.add_argument("--quick", action="store_true", help="a smoke test, too small to measure by")
    options = parser.parse_args()
    megabytes, rounds, peer_seconds = (6, 1, 1) if options.quick else (100, 3, 15)
    lines = real_lines(options.data)
    with tempfile.TemporaryDirectory(prefix="paceline-bench-") as scratch:
        small = write_corpus(Path(scratch, "small.jsonl"), lines, megabytes)
        print(f"{len(lines):,} documents, {sum(map(len, lines)) / 1e6:.0f} MB; {psutil.cpu_count()} cores")
        print(SETTINGS)
        compare(small, megabytes, rounds, peer_seconds)
        scale(small, write_corpus(Path(scratch, "large.jsonl"), lines, 10 * megabytes), megabytes, rounds)


def compare(corpus, megabytes, rounds, peer_seconds):
    contestants = {
        "datasets": lambda: run_peer(corpus, "tokenizers", peer_seconds),
        "datasets, given fastokens": lambda: run_peer(corpus, "fastokens", peer_seconds),
        "Loader, workers=0": lambda: measure("epoch", path=corpus, workers=0),
        "Loader, workers=2": lambda: measure("epoch", path=corpus, workers=2),
        "services": lambda: measure("epoch", path=corpus, workers=None),
        "the bare engine, 1 process": lambda: measure("engine", path=corpus, processes=1),
        "the bare engine, 2 processes": lambda: measure("engine", path=corpus, processes=2),
    }
    turns = [{name: run()["rate"] for name, run in contestants.items()} for _ in range(rounds)]
    print(f"\nFrom {megabytes} MB of JSON Lines to packed batches, median of {rounds}:")
    for name in contestants:
        rate, base = (median(turn[key] for turn in turns) for key in (name, "datasets, given fastokens"))
        mark = {"Loader, workers=2": " (mark 2)", "services": " (mark 1.3)"}.get(name, "")
        print(f"  {name:<32} {rate / 1e6:6.2f} M tokens/s  {rate / base:5.2f}x{mark}")
    alone, of_eight = (
        median(measure("each_rank", path=corpus, ranks=ranks)["seconds"] for _ in range(rounds))
        for ranks in (1, 8)
    )
    print(
        f"Processor time for an epoch: {of_eight:.2f} s on the busiest of 8 ranks, and {alone:.2f} s alone:",
        end=" ",
    )
    print(f"{of_eight / alone:.2f}x (mark 0.25)")


def scale(small, large, megabytes, rounds):
    print("\nAt ten times the data (memory: all processes, at the most in the first and the second half):")
    for name, workers in [("Loader, workers=2", 2), ("services", None)]:
        rates = []
        for size, corpus in [(megabytes, small), (10 * megabytes, large)]:
            result = measure("epoch", path=corpus, workers=workers)
            rates.append(result["rate"])
            memory = " and ".join(f"{half / 1e6:.0f}" for half in result["memory"])
            speed = f"{rates[-1] / 1e6:6.2f} M tokens/s  {rates[-1] / rates[0]:.2f}x"
            print(f"  {name:<18} {size:5} MB  {speed}  {memory} MB")
    print(
        f"\nFrom a new Loader to its first batch, restored 90% into {10 * megabytes} MB, median of {rounds}:"
    )
    batches = result["batches"] * 9 // 10
    for name, path in [
        ("one plain file (target 2 s)", large),
        (f"{COMPRESSED_FILES} zstd files", compress(large)),
    ]:
        state = measure("position", path=path, batches=batches)
        seconds = median(measure("resume", path=path, state=state)["seconds"] for _ in range(rounds))
        print(f"  {name:<32} {seconds:6.2f} s, from a state of {len(json.dumps(state)):,} bytes")


def real_lines(folder):
    from paceline.config.data import DataConfig
    from paceline.data.counting import read_in_order
    from paceline.data.listing.list_files import list_files
    from paceline.data.order.shuffle import permutation

    found = (path for pattern in ("*.txt", "*.jsonl") for path in folder.rglob(pattern))
    paths = sorted(path for path in found if not path.name.startswith(("README", "LICENSE")))
    if not paths:
        sys.exit(f"{folder} holds no .txt or .jsonl files")
    config = DataConfig.parse({"path": paths})
    texts = [
        text for _, block in read_in_order(config, list_files(config, "train")) for text in block.records
    ]
    texts = [texts[index] for index in permutation(0, len(texts)) if isinstance(texts[index], str)]
    return [json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n" for text in texts]


def write_corpus(path, lines, megabytes):
    with path.open("wb") as out:
        for line in cycle(lines):
            out.write(line)
            if out.tell() >= megabytes * 1e6:
                return str(path)
    raise ValueError("there are no lines")


def compress(corpus):
    import zstandard

    folder = Path(corpus).with_suffix("")
    folder.mkdir()
    with Path(corpus).open("rb") as lines:
        for index in range(COMPRESSED_FILES):
            part = lines.read(Path(corpus).stat().st_size // COMPRESSED_FILES) + lines.readline()
            (folder / f"{index}.jsonl.zst").write_bytes(zstandard.compress(part))
    return str(folder)


def run_peer(corpus, engine, seconds):
    from huggingface_hub import hf_hub_download

    tokenizer = hf_hub_download(TOKENIZER, "tokenizer.json")
    arguments = [corpus, tokenizer, engine, SETTINGS["max_length"], SETTINGS["batch_size"], seconds]
    packages = [PEER, *(f"{name}=={version(name)}" for name in ("tokenizers", "fastokens"))]
    command = [own_python("datasets", packages), "-P", Path(__file__).with_name("text_peer.py"), *arguments]
    return json.loads(
        subprocess.check_output(list(map(str, command)), env={**os.environ, "HF_HUB_OFFLINE": "1"})
    )


def measure(name, **arguments):
    call = f"text.{name}(**json.loads(input()))"
    script = f"import json; from tests.benchmarks import text; print(json.dumps({call}))"
    root = Path(__file__).parents[2]
    return json.loads(
        subprocess.check_output(
            [sys.executable, "-c", script], input=json.dumps(arguments), text=True, cwd=root
        )
    )


def epoch(path, workers):
    """`workers=None` goes through the services."""
    from paceline import Loader

    with through_services(path) if workers is None else Loader(path, workers=workers, **SETTINGS) as loader:
        loader.get_batch()
        tokens, memory, start = 0, [], time.perf_counter()
        processes = [psutil.Process(), *psutil.Process().children()]
        for count, batch in enumerate(loader):
            tokens += int(batch["attention_mask"].numpy().sum())
            if count % 100 == 0:
                memory.append(sum(process.memory_info().rss for process in processes))
        rate = tokens / (time.perf_counter() - start)
    halves = memory[: len(memory) // 2 + 1], memory[len(memory) // 2 :]
    return {"rate": rate, "batches": count + 2, "memory": list(map(max, halves))}


def each_rank(path, ranks):
    """They run side by side, and now and then wait for each other, as training makes them."""
    context = multiprocessing.get_context("fork")
    together, seconds = context.Barrier(ranks), context.Array("d", ranks)

    def run(rank):
        with Loader(path, shard_rank=rank, num_shards=ranks, **SETTINGS) as loader:
            for _ in range(WARM_BATCHES // ranks):
                loader.get_batch()
                together.wait(120)
            start = time.process_time()
            for step, _ in enumerate(loader):
                if step % 16 == 0:
                    together.wait(120)
            together.wait(120)
            seconds[rank] = time.process_time() - start

    from paceline import Loader

    processes = [context.Process(target=run, args=[rank]) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        assert process.exitcode == 0
    return {"seconds": max(seconds)}


def engine(path, processes):
    """The limit: texts that are in memory already become ids, on one thread in each process."""
    os.environ["RAYON_NUM_THREADS"] = "1"
    texts = [json.loads(line)["text"] for line in Path(path).read_bytes().splitlines()]
    groups = [texts[at : at + TEXTS_AT_ONCE] for at in range(0, len(texts), TEXTS_AT_ONCE)]
    context = multiprocessing.get_context("fork")
    with context.Manager() as manager, context.Pool(processes) as pool:
        ready = manager.Barrier(processes)
        results = pool.starmap(encode_all, [(groups[index::processes], ready) for index in range(processes)])
    tokens, seconds = zip(*results, strict=True)
    return {"rate": sum(tokens) / max(seconds)}


def encode_all(groups, ready):
    from paceline.data.text.tokenizer_engine import load_fastokens
    from paceline.data.text.vocabulary import load_vocabulary

    encode = load_fastokens(load_vocabulary(TOKENIZER)).tokenizer.encode_batch_flat
    encode(groups[0])
    ready.wait(timeout=60)
    start = time.perf_counter()
    tokens = sum(len(encode(texts)[0]) // 4 for texts in groups[1:])
    return tokens, time.perf_counter() - start


def position(path, batches):
    from paceline import Loader

    with Loader(path, workers=2, **SETTINGS) as loader:
        for _ in islice(loader, batches):
            pass
        return loader.state_dict()


def resume(path, state):
    from paceline import Loader

    start = time.perf_counter()
    loader = Loader(path, **SETTINGS)
    loader.load_state_dict(state)
    loader.get_batch()
    return {"seconds": time.perf_counter() - start}


@contextmanager
def through_services(path):
    """A Redis, a loader and two tokenizers, each a process."""
    import tomli_w

    from paceline import Loader
    from paceline.launch.redis_server import PrivateRedis, private_folder

    with ExitStack() as stack:
        folder = private_folder()
        stack.callback(shutil.rmtree, folder)
        redis = PrivateRedis(folder)
        stack.enter_context(running_redis(redis))
        job = folder / "job.toml"
        job.write_text(tomli_w.dumps({"data": {"path": path, **SETTINGS}}))
        services = []
        for name in ("loader", "tokenizer", "tokenizer"):
            command = [sys.executable, "-m", f"paceline_{name}", "serve", job]
            environment = {**os.environ, "PACELINE_REDIS_URL": redis.url}
            services.append(
                stack.enter_context(subprocess.Popen(command, env=environment, stderr=subprocess.PIPE))
            )
            stack.callback(services[-1].kill)
        for service in services:
            if not any(b"ready" in line for line in service.stderr):
                sys.exit(f"{service.args} did not start")
        yield stack.enter_context(Loader.connect(redis.url, job))


if __name__ == "__main__":
    main()
