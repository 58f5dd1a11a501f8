"""Fine-tunes distilgpt2 on WikiText-2's validation file, as a job and in a plain loop, and scores both.

It checks quality, not time. The loop takes the job's batches and optimizer settings, but transformers' own
loss and its own dropout masks. Every model is scored by the same plain code on the start of the test file.
"""

import argparse
import math
import tempfile
from itertools import islice
from pathlib import Path

import tomli_w
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from paceline import Loader
from paceline.model.restored_model import restoring
from tests.system.harness import Results, paceline

MODEL = "distilbert/distilgpt2"
BATCHES_PER_STEP = 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with valid.txt and test.txt")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--test-batches", type=int, default=24)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="paceline-bench-") as scratch:
        job = write_job(Path(scratch), options)
        paceline("run", job, timeout=None)
        run = Results(job.parent / "run")
        with Loader.from_job(job, split="test") as loader:
            batches = list(islice(loader, options.test_batches))
        model, exported = (AutoModelForCausalLM.from_pretrained(each) for each in (MODEL, f"{run.out}/model"))
        figures = {"before": perplexity(model, batches), "Paceline's export": perplexity(exported, batches)}
        figures["Paceline's own summary"] = run.summary["test"]["perplexity"]
        figures["plain loop"] = perplexity(train_plainly(model, job, options.steps), batches)
        difference = largest_logit_difference(run.folder, exported)
    print(f"Perplexity on {sum(map(targets, batches)):,} test tokens, after {options.steps} steps:")
    for name, value in figures.items():
        print(f"  {name:<24} {value:.2f}")
    print(f"Largest difference in logits between the checkpoint and its export: {difference:g}")
    is_alike = math.isclose(figures["Paceline's export"], figures["plain loop"], rel_tol=0.02)
    if not (is_alike and figures["Paceline's export"] < figures["before"] and difference < 1e-4):
        raise SystemExit("missed the marks: lower than before, within 2% of the loop, and the same logits")


def write_job(folder, options):
    files = {
        "path": str(options.data.absolute() / "valid.txt"),
        "test": str(options.data.absolute() / "test.txt"),
    }
    train = {
        "steps": options.steps,
        "validation_batches": options.test_batches,
        "threads": 1,
        "device": "cpu",
    }
    job = {
        "out": "run",
        "data": {**files, "max_length": 128, "batch_size": 2, "packing": "concat"},
        "model": {"recipe": "lm", "pretrained": MODEL},
        "train": {**train, "batches_per_step": BATCHES_PER_STEP},
    }
    (folder / "job.toml").write_text(tomli_w.dumps(job))
    return folder / "job.toml"


def train_plainly(model, job, steps):
    torch.manual_seed(0)
    groups = [
        {"params": [each for each in model.parameters() if each.ndim > 1], "weight_decay": 0.01},
        {"params": [each for each in model.parameters() if each.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=5e-5, fused=True)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1))
    with Loader.from_job(job) as loader:
        for _ in range(steps):
            batches = [loader.get_batch() for _ in range(BATCHES_PER_STEP)]
            batch = {key: torch.cat([each[key] for each in batches]) for key in ("input_ids", "labels")}
            model.train()(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            warm_up.step()
    return model.eval()


def targets(batch):
    return int((batch["labels"][:, 1:] != -100).sum())


@torch.no_grad()
def perplexity(model, batches):
    total = sum(model(each["input_ids"], labels=each["labels"]).loss * targets(each) for each in batches)
    return math.exp(total / sum(map(targets, batches)))


@torch.no_grad()
def largest_logit_difference(run, exported):
    """Each side tokenizes the text by itself."""
    text = "The European lobster is a species of clawed lobster from the eastern Atlantic Ocean."
    theirs = exported(**AutoTokenizer.from_pretrained(run.files.url("model"))(text, return_tensors="pt"))
    with restoring(run, None, "cpu") as (restored, _), restored.computing(0):
        ours = restored.model(torch.tensor([restored.recipe.vocabulary.encode(text)]))
    return float((ours.logits - theirs.logits).abs().max())


if __name__ == "__main__":
    main()
