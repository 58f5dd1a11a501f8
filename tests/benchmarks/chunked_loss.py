"""A batch's time and memory with `model.loss_chunk_tokens` and without, at GPT-2's vocabulary."""

import multiprocessing
import resource
import statistics
import time

import torch

from paceline import LanguageModel
from paceline.model.load import build_model

CONFIG = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
CONFIG |= {"num_attention_heads": 4, "vocab_size": 50257}


def measure(options):
    model = build_model(
        recipe := LanguageModel({"config": CONFIG, **options}, {"path": "x", "max_length": 512}), 0
    )
    ids = torch.randint(50257, (4, 512))
    batch, times = {"input_ids": ids, "labels": ids, "position_ids": torch.arange(512).repeat(4, 1)}, []
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for _ in range(4):
        began = time.perf_counter()
        recipe.loss(model, batch).backward()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:]), (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        runs = pool.map(measure, [{}, {"loss_chunk_tokens": 256}] * 3, chunksize=1)
    plain, chunked = ([statistics.median(each) for each in zip(*runs[at::2], strict=True)] for at in (0, 1))
    print(f"All logits at once: {plain[0]:.2f} s, and {plain[1]:.0f} MB")
    print(f"In chunks of 256:   {chunked[0]:.2f} s, and {chunked[1]:.0f} MB")
    print(f"That is {chunked[0] / plain[0]:.2f}x the time; the mark is 1.05")
