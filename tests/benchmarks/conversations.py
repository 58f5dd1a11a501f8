"""From a file of conversations to packed rows: `Loader` beside the preparation that TRL's SFTTrainer does.

The conversations are made of the speeches' sentences, with one to four answers. TRL labels every token, which
is less work, and gets no cache. Both load the tokenizer and read the file while the clock runs.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from statistics import median

import datasets
import transformers

from paceline import Loader
from paceline.data.text.vocabulary import load_vocabulary
from tests.benchmarks.peers import own_package
from tests.benchmarks.tuning import QUIET

TOKENIZER, MAX_LENGTH, CONVERSATIONS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2048, 10_000


def write_conversations(path, speeches):
    texts = [json.loads(line)["text"] for file in sorted(speeches.glob("*.jsonl")) for line in file.open()]
    sentences, draw = [f"{each.strip()}." for text in texts for each in text.split(". ")], random.Random(0)

    def message(role, most):
        start = draw.randrange(len(sentences) - most)
        return {"role": role, "content": " ".join(sentences[start : start + draw.randint(1, most)])[:1500]}

    def turns():
        while True:
            yield from (message("user", 2), message("assistant", 7))

    with path.open("w") as out:
        for _ in range(CONVERSATIONS):
            print(json.dumps({"messages": list(islice(turns(), 2 * draw.randint(1, 4)))}), file=out)


def with_trl(path, processes):
    import trl

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=49152, **sizes))
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        settings = trl.SFTConfig(
            folder, max_length=MAX_LENGTH, packing=True, dataset_num_proc=processes, **QUIET
        )
        start = time.perf_counter()
        data = datasets.load_dataset("json", data_files=str(path), split="train", cache_dir=folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
        rows = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer).train_dataset
        return time.perf_counter() - start, sum(map(sum, rows["seq_lengths"]))


def with_loader(path, workers):
    start = time.perf_counter()
    keys = {"tokenizer": TOKENIZER, "messages_column": "messages", "max_length": MAX_LENGTH}
    with Loader(path, workers=workers, **keys) as loader:
        tokens = sum(int(batch["attention_mask"].numpy().sum()) for batch in loader)
    return time.perf_counter() - start, tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with the speeches as JSON Lines")
    sys.path.append(str(own_package("trl==1.20.0")))
    datasets.disable_progress_bars()
    load_vocabulary(TOKENIZER)  # Downloads it.
    with tempfile.TemporaryDirectory(prefix="paceline-bench-") as scratch:
        write_conversations(path := Path(scratch, "chats.jsonl"), parser.parse_args().data)
        contestants = {
            "TRL": lambda: with_trl(path, None),
            "TRL, dataset_num_proc=2": lambda: with_trl(path, 2),
            "Loader, workers=0": lambda: with_loader(path, 0),
            "Loader, workers=2": lambda: with_loader(path, 2),
        }
        turns = [{name: run() for name, run in contestants.items()} for _ in range(3)]
    seconds = {name: median(turn[name][0] for turn in turns) for name in contestants}
    for name, each in seconds.items():
        print(f"  {name:<26} {each:6.2f} s for {turns[0][name][1]:,} tokens")
    theirs, ours = (min(each for name, each in seconds.items() if who in name) for who in ("TRL", "Loader"))
    print(f"The faster of each: {theirs / ours:.1f}x (mark 5)")


if __name__ == "__main__":
    main()
