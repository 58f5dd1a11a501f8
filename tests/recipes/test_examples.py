"""Runs everything in docs/examples/ on tiny data, and the commands that use a run's model on the results."""

import json
import math
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from paceline.base.errors import InputError, PacelineError
from paceline_trainer.cli import app
from tests.recipes.samples import POSITIONS, TEMPLATE, write_chats, write_clicks, write_pictures
from tests.system.faults import Faults
from tests.system.harness import Results, Run, paceline, write_text

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
SMALL = ["replicas.trainer=1", "train.threads=1", "train.device=cpu"]


@pytest.fixture
def here(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def tool(capsys):
    """`paceline ARGUMENTS…` in this process, which has torch already. Returns what it printed."""

    def call(*arguments):
        capsys.readouterr()
        app([*map(str, arguments)], exit_on_error=False, result_action="return_value")
        return capsys.readouterr().out.rstrip("\n")

    threads = torch.get_num_threads()
    yield call
    torch.set_num_threads(threads)


def run_example(name, *overrides):
    paceline("run", f"{name}.toml", *SMALL, *overrides)
    return Results(Path("runs", name).absolute())


def run_language_example(name, pretrained, *overrides):
    for seed, (split, documents) in enumerate({"train": 300, "valid": 20, "test": 20}.items()):
        write_text(Path(f"{split}.txt"), documents, seed)
    return run_example(name, f"model.pretrained={pretrained}", f"data.max_length={POSITIONS}", *overrides)


def loss_in_transformers(model, folder, file):
    """Each document alone, as a user of the export would see it."""
    tokenizer, total, count = transformers.AutoTokenizer.from_pretrained(folder), 0.0, 0
    for document in Path(file).read_text().split("\n\n"):
        ids = tokenizer(document + tokenizer.eos_token, return_tensors="pt")["input_ids"]
        total += model(input_ids=ids, labels=ids).loss.item() * (ids.numel() - 1)
        count += ids.numel() - 1
    return total / count


def test_every_example_has_a_test():
    assert all(f"test_{path.stem}" in globals() for path in EXAMPLES.glob("*.*"))


def test_fine_tune(here, pretrained, tool):
    run = run_language_example("fine_tune", pretrained, "train.checkpoint_every=10")
    test, load = run.summary["test"], transformers.AutoModelForCausalLM.from_pretrained
    assert test["perplexity"] == pytest.approx(math.exp(test["loss"]))
    exported = loss_in_transformers(load(f"{run.out}/model"), f"{run.out}/model", "test.txt")
    assert exported == pytest.approx(test["loss"], rel=1e-5)
    assert exported < loss_in_transformers(load(pretrained, dtype=torch.float32), pretrained, "test.txt")
    assert list(Path(run.out, "samples").glob("step-*.txt"))

    figures = {name: run.summary[name] for name in ("validation", "test")}
    assert json.loads(tool("eval", run.out, "--json")) == {"step": run.summary["steps"], **figures}
    assert json.loads(tool("eval", run.out, "test.txt", "--json"))["file"] == test


def test_chat(here, pretrained, tool):
    write_chats(here / "chats.jsonl", 150)
    run = run_language_example("chat", pretrained, "optimizer.lr=0.03")
    assert tool("sample", run.out, "--prompt=dog", "--temperature=0") == "user: dog\nassistant: the fox"

    folder = tool("export", run.out)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert tokenizer.chat_template == TEMPLATE
    asked = tokenizer.apply_chat_template(
        [{"role": "user", "content": "dog"}], add_generation_prompt=True, return_tensors="pt"
    )
    answer = model.generate(**asked, max_new_tokens=20, repetition_penalty=1.0)[0]
    assert tokenizer.decode(answer).endswith("<|start|>assistant\nthe fox<|end|>")


def test_lora(here, pretrained):
    import peft

    run = run_language_example("lora", pretrained)
    trained = [each.name for each in run.folder.read_pins().model.tensors if each.role == "trained"]
    assert trained
    assert all("lora_" in name for name in trained)
    adapter = f"{run.out}/model/adapter"
    model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    with model.disable_adapter():
        before = loss_in_transformers(model, adapter, "valid.txt")
    merged = loss_in_transformers(model.merge_and_unload(), adapter, "valid.txt")
    assert before > merged == pytest.approx(run.summary["validation"]["loss"], rel=1e-5)


def test_ctr(here, tool):
    write_clicks(here / "clicks.csv", 4000)
    run = run_example("ctr", "train.checkpoint_every=10", "train.validate_every=10")
    assert run.summary["test"]["auc"] > 0.9
    figures = json.loads(paceline("eval", run.out, "--json"))
    assert figures == {"step": run.summary["steps"]} | {
        each: run.summary[each] for each in ("validation", "test")
    }

    newest, step, oldest = run.checkpoints
    auc, loss = (run.metrics[step - 1][f"validation_{name}"] for name in ("auc", "loss"))
    said = f"step {step}, validation: loss {loss:.4f}, auc {auc:.4f}"
    assert tool("eval", run.out, "--split=validation", f"--step={step}") == said
    write_clicks(here / "tomorrow.csv", 300, seed=1)
    assert json.loads(tool("eval", run.out, "tomorrow.csv", "--json"))["file"]["auc"] > 0.9

    for file in Path(run.folder.checkpoints.url(run.folder.choose_checkpoint(newest))).glob("shard*"):
        file.write_bytes(file.read_bytes()[::-1])
    damaged = f"step {newest} is damaged: .* Take an earlier one with --step {step} or --step {oldest}."
    for command in ("eval", "export", "sample"):
        with pytest.raises(PacelineError, match=damaged):
            tool(command, run.out)
    assert f"--step {step} or" in paceline("export", run.out, "--tables", status=1)
    assert not list(Path(run.out).glob("exports/**/*.*"))
    assert load_file(Path(tool("export", run.out, f"--step={step}"), "tables/features.safetensors"))


def test_classifier(here, tool):
    write_pictures(here / "pictures", 90)
    run = run_example(
        "classifier",
        "data.validation=0.4",
        "train.validation_batches=1",
        "train.precision=bfloat16",
        "train.micro_batch_size=10",
    )
    assert run.summary["validation"]["accuracy"] == 1
    assert json.loads(tool("eval", run.out, "--json"))["validation"] == run.summary["validation"]
    assert (
        json.loads(tool("eval", run.out, "--json", "--batches=9"))["validation"] != run.summary["validation"]
    )
    assert tool("predict", run.out, "pictures").split() == [*"0" * 30, *"1" * 30, *"2" * 30]

    mistakes = {
        ("eval", "--split=test"): "has no test data",
        ("eval", "--split=train", "pictures"): "a file or --split, not both",
        ("eval", "absent"): "absent",
        ("eval", "--step=1"): "no checkpoint of step 1; it has",
        ("export", "--to=classifier.py/model"): "cannot write to .*classifier.py/model",
        ("sample",): "Classifier cannot sample",
    }
    for (command, *arguments), message in mistakes.items():
        with pytest.raises(InputError, match=message):
            tool(command, run.out, *arguments)


def test_gan(here, tool):
    write_pictures(here / "pictures", 40)
    small = ["data.crop_size=16", "data.batch_size=4", "model.width=4", "train.steps=30"]
    small += ["train.validate_every=10", "train.checkpoint_every=8", "train.batches_per_step=2"]
    calm = run_example("gan", *small)
    assert all(line["generator_loss"] > 0 < line["discriminator_loss"] for line in calm.metrics)
    weights = load_file(f"{calm.out}/model/model.safetensors")
    assert weights["generator.layers.2.num_batches_tracked"] == 30

    faults = Faults(here / "faults")
    faults.at("mid_step", 5, "SIGKILL", "trainer")
    faults.at("mid_step", 14, "SIGKILL", "params")
    faults.hold(28)
    with Run(here / "gan.toml", *SMALL, *small, "replicas.params=2", env=faults.env) as rough:
        faults.play(rough)
        faults.hold(None)
        rough.finish().assert_equals(calm)
    sheets = [
        {file.name: file.read_bytes() for file in Path(each.out).glob("samples/*")} for each in (calm, rough)
    ]
    assert sorted(sheets[0]) == [f"step-000000{step}.png" for step in (10, 20, 30)]
    assert sheets[0] == sheets[1]

    one, again, other = (
        Image.open(tool("sample", calm.out, "--length=4", *more))
        for more in ([], ["--to=a.png"], ["--seed=1"])
    )
    assert (one.format, one.size) == ("PNG", (38, 38))
    assert one.tobytes() == again.tobytes() != other.tobytes()
    with pytest.raises(InputError, match=r"end a\.jpg in \.png"):
        tool("sample", calm.out, "--to=a.jpg")


def run_script(name, *arguments, monkeypatch, capsys):
    """Returns the losses that it printed."""
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(name, run_name="__main__")
    return [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]


def test_loop_with_loader(here, monkeypatch, capsys):
    write_text(here / "train.txt", 200, 0)
    whole, first, rest = (
        run_script("loop_with_loader.py", "train.txt", file, steps, monkeypatch=monkeypatch, capsys=capsys)
        for file, steps in [("a.pt", 40), ("b.pt", 15), ("b.pt", 40)]
    )
    assert whole == first + rest
    assert whole[-1] < whole[0] - 0.5


def test_loop_with_embedding(here, monkeypatch, capsys):
    losses = run_script("loop_with_embedding.py", monkeypatch=monkeypatch, capsys=capsys)
    assert losses[-1] < 0.05 < losses[0]
