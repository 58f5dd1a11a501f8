"""A `ctr` job from its CSV file, beside a plain PyTorch DeepFM on tensors that are in memory already.

Both train the same model on MovieLens, with the same batch, Adam, and AdaGrad for the embeddings. The peer
has sparse `nn.Embedding`s over row numbers, and both cores.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from torch import nn
from torch.nn import functional

from paceline import Loader
from tests.benchmarks.serving import write_job
from tests.system.harness import Results, paceline

BATCH, STEPS, WARM = 4096, 300, 50


class DeepFM(nn.Module):
    def __init__(self, keys, fields):
        super().__init__()
        self.rows = nn.Embedding(keys, 17, sparse=True)
        nn.init.normal_(self.rows.weight, std=0.01)
        self.deep = nn.Sequential(
            nn.Linear(16 * fields, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1)
        )

    def forward(self, singles, bag_rows, owners, scales):
        one, bag = self.rows(singles), self.rows(bag_rows) * scales[:, None]
        pooled, squares = (
            one.new_zeros(len(one), 17).index_add(0, owners, each) for each in (bag, bag.square())
        )
        sums, squares = one.sum(1) + pooled, one.square().sum(1) + squares
        pairs = (sums.square() - squares)[:, 1:].sum(1) / 2
        return sums[:, 0] + pairs + self.deep(torch.cat([one[..., 1:].flatten(1), pooled[:, 1:]], 1))[:, 0]


def plain(job):
    with Loader.from_job(job) as loader:
        batches = list(loader)
    keys = torch.cat([batch[name].flatten() for batch in batches for name in ("keys", "bag_keys")]).unique()

    def inputs(batch):
        sizes = batch["bag_offsets"].flatten().diff(append=torch.tensor([len(batch["bag_keys"])]))
        owners = torch.arange(len(sizes)).repeat_interleave(sizes)
        rows = (torch.searchsorted(keys, batch[name]) for name in ("keys", "bag_keys"))
        return *rows, owners, sizes[owners].float().rsqrt(), batch["labels"]

    batches, model = list(map(inputs, batches)), DeepFM(len(keys), 3)
    optimizers = torch.optim.Adam(model.deep.parameters()), torch.optim.Adagrad(model.rows.parameters(), 0.05)
    for step in range(STEPS):
        if step == WARM:
            start = time.perf_counter()
        *features, labels = batches[step % len(batches)]
        functional.binary_cross_entropy_with_logits(model(*features), labels).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return (STEPS - WARM) * BATCH / (time.perf_counter() - start)


def ours(job):
    paceline("run", job, f"out={(out := Path(tempfile.mkdtemp(dir=job.parent), 'run'))}")
    lines = Results(out).metrics
    return (STEPS - WARM) * BATCH / (lines[-1]["seconds"] - lines[WARM - 1]["seconds"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with MovieLens's train.csv")
    data = {
        "path": str(parser.parse_args().data.absolute() / "train.csv"),
        "batch_size": BATCH,
        "drop_last": True,
    }
    with tempfile.TemporaryDirectory(prefix="paceline-bench-") as scratch:
        job = write_job(Path(scratch, "job"), data, steps=STEPS, batches_per_step=1)
        theirs, own = map(median, zip(*((plain(job), ours(job)) for _ in range(3)), strict=True))
    print(f"Rows a second: {own:,.0f}, and {theirs:,.0f} for the plain loop: {own / theirs:.2f}x (mark 2)")


if __name__ == "__main__":
    main()
