"""`dpo`, `classify` and a mix by tokens on real text and hub models, beside TRL and transformers.

It checks results, not time. The labels are facts about the speeches: the era of each, and what follows what.
"""

import argparse
import json
import random
import sys
import tempfile
from itertools import islice, pairwise
from pathlib import Path

import datasets
import tomli_w
import torch
import transformers

from paceline import Loader
from paceline.config.load import load_job
from paceline.model.load import build_model, load_recipe
from tests.benchmarks.peers import own_package
from tests.system.harness import Results, paceline

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
STEPS, BATCH = 200, 16
QUIET = {"report_to": [], "use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "bf16": False}


def write_job(folder, records, **job):
    folder.mkdir()
    (folder / "train.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    job = {"out": "run", "train": {"steps": 1}} | job
    job["data"] = {"path": "train.jsonl", "shuffle": False} | job["data"] if records else job["data"]
    (folder / "job.toml").write_text(tomli_w.dumps(job))
    return folder / "job.toml"


def built(job):
    recipe = load_recipe(load_job(job))
    return recipe, build_model(recipe, 0).eval()


@torch.no_grad()
def dpo_difference(folder, sentences, pretrained, *, is_chat):
    import trl

    def turn(role, text):
        return [{"role": role, "content": text}] if is_chat else " " * (role == "assistant") + text

    records = [
        {
            "prompt": turn("user", asked),
            "chosen": turn("assistant", true),
            "rejected": turn("assistant", other),
        }
        for (asked, true), other in zip(pairwise(sentences[:9]), sentences[100:], strict=False)
    ]
    job = write_job(
        folder,
        records,
        data={"batch_size": 4, "max_length": 512},
        model={"recipe": "dpo", "pretrained": pretrained},
    )
    recipe, model = built(job)
    for each in model.policy.parameters():
        each += 1e-3 * torch.randn_like(each)
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    peer = trl.DPOTrainer(
        model.policy,
        model.reference,
        args=trl.DPOConfig(str(folder), gradient_checkpointing=False, **QUIET),
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=tokenizer,
    )
    theirs = (peer.data_collator(list(peer.train_dataset)[at : at + 4]) for at in (0, 4))
    losses = [
        (recipe.loss(model, own).item(), peer.compute_loss(peer.model.eval(), other).item())
        for own, other in zip(Loader.from_job(job), theirs, strict=True)
    ]
    print(f"dpo on {pretrained}, Paceline's loss and TRL's: {losses}")
    return max(abs(own - other) for own, other in losses)


@torch.no_grad()
def picture_difference(folder, photos):
    data = {"kind": "image", "path": str(photos), "batch_size": 8}
    job = write_job(folder, [], data=data, model={"recipe": "classify", "pretrained": "microsoft/resnet-50"})
    (recipe, model), batch = built(job), Loader.from_job(job).get_batch()
    processor = transformers.AutoImageProcessor.from_pretrained("microsoft/resnet-50")
    pictures = list(((batch["images"] + 1) * 127.5).round().byte().numpy())
    inputs = processor(pictures, do_resize=False, return_tensors="pt")
    own, other = recipe.loss(model, batch).item(), model(**inputs, labels=batch["labels"]).loss.item()
    print(f"classify on pictures, Paceline's loss and transformers': {own}, {other}")
    return abs(own - other)


def classifier_differences(folder, train, held_out):
    """Of the loss and of the accuracy. Both runs have the same order and the same first weights."""
    job = write_job(
        folder,
        train,
        data={"validation": "valid.jsonl", "max_length": 48, "batch_size": BATCH},
        model={"recipe": "classify", "pretrained": ENCODER},
        optimizer={"lr": 1e-4, "weight_decay": 0.0, "schedule": "linear", "clip_norm": 1.0},
        train={"steps": STEPS, "batches_per_step": 1, "validate_every": STEPS},
    )
    (folder / "valid.jsonl").write_text("".join(json.dumps(each) + "\n" for each in held_out))
    (recipe, model), tokenizer = built(job), transformers.AutoTokenizer.from_pretrained(ENCODER)
    train, held_out = (
        [
            {**tokenizer(each["text"], truncation=True, max_length=48), "label": each["label"]}
            for each in split
        ]
        for split in (train, held_out)
    )
    collate = transformers.DataCollatorWithPadding(tokenizer)
    with torch.no_grad():
        losses = [
            (recipe.loss(model, batch).item(), model(**collate(train[BATCH * at :][:BATCH])).loss.item())
            for at, batch in enumerate(islice(Loader.from_job(job), 3))
        ]
    print(f"classify on text, Paceline's loss and transformers': {losses}")
    settings = {"max_steps": STEPS, "per_device_train_batch_size": BATCH, "learning_rate": 1e-4}
    arguments = transformers.TrainingArguments(
        folder, train_sampling_strategy="sequential", **settings, **QUIET
    )
    (peer := transformers.Trainer(model, arguments, collate, train)).train()
    predicted = peer.predict(held_out)
    theirs = float((predicted.predictions.argmax(1) == predicted.label_ids).mean())
    paceline("run", job, timeout=None)
    own = Results(folder / "run").summary["validation"]["accuracy"]
    print(f"Accuracy on {len(held_out):,} sentences: Paceline {own:.2%}, Trainer {theirs:.2%}")
    return max(abs(one - other) for one, other in losses), abs(own - theirs)


def share_difference(data):
    mix = [
        {"name": "speeches", "path": str(data / "sotu/*.jsonl")},
        {"path": str(data / "tinyshakespeare/input.txt")},
    ]
    for mix_by in ("records", "tokens"):
        loader = Loader(mix=mix, mix_by=mix_by, tokenizer="gpt2", max_length=512)
        for _ in range(500):
            loader.get_batch()
        share = loader.report()["token_shares"]["speeches"]
        print(f"A 1:1 mix by {mix_by}: the speeches have {share:.2%} of the tokens")
    return abs(share - 0.5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data.absolute()
    sys.path.append(str(own_package("trl==1.20.0")))
    speeches = [json.loads(line) for file in sorted(data.glob("sotu/*.jsonl")) for line in file.open()]
    records = [
        {"text": f"{text.strip()}.", "label": sum(each["id"] > year for year in ("1900", "1970"))}
        for each in speeches
        for text in each["text"].split(". ")
        if 40 < len(text) < 300
    ]
    sentences = [each["text"] for each in records]
    random.Random(0).shuffle(records)
    with tempfile.TemporaryDirectory(prefix="paceline-bench-") as name:
        scratch, train = Path(name), records[: STEPS * BATCH]
        differences = [
            dpo_difference(scratch / "text", sentences, "distilbert/distilgpt2", is_chat=False),
            dpo_difference(scratch / "chat", sentences, "HuggingFaceTB/SmolLM2-135M-Instruct", is_chat=True),
            picture_difference(scratch / "pictures", data / "clothing/train"),
        ]
        loss, accuracy = classifier_differences(scratch / "classes", train, records[-3000:])
    if max(*differences, loss) > 1e-5 or max(accuracy, share_difference(data)) > 0.01:
        raise SystemExit(
            "missed the marks: losses within 1e-5, and the accuracy and the shares within a point"
        )


if __name__ == "__main__":
    main()
