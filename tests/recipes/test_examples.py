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

from paceline import load_model
from paceline.base.errors import InputError, PacelineError
from paceline_trainer.cli import app
from tests.recipes.samples import (
    POSITIONS,
    TEMPLATE,
    write_chats,
    write_clicks,
    write_encoder,
    write_pictures,
    write_preferences,
    write_reviews,
    write_views,
    write_vision_model,
)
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


def assert_unmoved_by_kills(name, calm, *overrides):
    faults = Faults(Path("faults").absolute())
    faults.at("mid_step", 2, "SIGKILL", "trainer")
    faults.at("mid_step", 4, "SIGKILL", "coordinator")
    faults.at("mid_step", 6, "SIGKILL", "params")
    settings = [*SMALL, *overrides, "replicas.params=2", "train.checkpoint_every=5"]
    with Run(Path(f"{name}.toml").absolute(), *settings, env=faults.env) as rough:
        faults.play(rough)
        rough.finish().assert_equals(calm)
    assert rough.summary["data"] == calm.summary["data"]


def test_lora(here, pretrained, tool):
    import peft

    run = run_language_example("lora", pretrained)
    assert_unmoved_by_kills("lora", run, f"model.pretrained={pretrained}", f"data.max_length={POSITIONS}")
    manifest, _ = run.folder.checkpoints.open(run.folder.choose_checkpoint(None))
    own = {extent.tensor for file in manifest.files if not file.is_frozen for extent in file.extents}
    assert own and all("lora_" in name or "inv_freq" in name for name in own)
    assert len(list(Path(run.out, "frozen").iterdir())) == len(list(here.glob("run/frozen/*"))) == 1

    adapter, folder = f"{run.out}/model/adapter", f"{run.out}/model"
    model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    with model.disable_adapter():
        before = loss_in_transformers(model, adapter, "valid.txt")
    after = pytest.approx(run.summary["validation"]["loss"], rel=1e-5)
    assert before > loss_in_transformers(model, adapter, "valid.txt") == after
    merged = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert loss_in_transformers(merged, folder, "valid.txt") == after
    shutil.rmtree(f"{run.out}/checkpoints")
    assert json.loads(tool("eval", run.out, "--json"))["validation"] == run.summary["validation"]


def test_dpo(here, pretrained, tool):
    write_preferences(here / "preferences.jsonl", 120, as_messages=True)
    settings = [f"model.pretrained={pretrained}", f"data.max_length={POSITIONS}", "optimizer.lr=0.01"]
    run = run_example("dpo", *settings)
    assert run.metrics[0]["loss"] == pytest.approx(math.log(2))
    assert run.summary["validation"]["reward_accuracy"] == run.metrics[-1]["reward_accuracy"] == 1
    assert_unmoved_by_kills("dpo", run, *settings)
    assert (
        load_file(f"{run.out}/model/model.safetensors").keys()
        == load_file(f"{pretrained}/model.safetensors").keys()
    )
    shutil.rmtree(f"{run.out}/checkpoints")
    assert json.loads(tool("eval", run.out, "--json"))["validation"] == run.summary["validation"]


def test_classify_text(here, tool):
    labels = write_reviews(here / "reviews.csv", 300)
    settings = [f"model.pretrained={write_encoder(here / 'bert')}", "optimizer.lr=0.02", "train.epochs=8"]
    run = run_example("classify_text", *settings)
    assert run.summary["validation"]["f1"] == 1
    assert run.summary["best_step"] < run.summary["steps"]
    assert_unmoved_by_kills("classify_text", run, *settings)
    assert tool("predict", run.out, "reviews.csv").split() == labels
    assert json.loads(tool("eval", run.out, "reviews.csv", "--json"))["file"]["accuracy"] == 1
    assert transformers.pipeline("text-classification", f"{run.out}/model")("the fox")[0]["label"] == "good"


def test_classify_pictures(here, tool):
    write_pictures(here / "pictures", 90)
    for number, name in enumerate(["red", "green", "blue"]):
        (here / f"pictures/{number}").rename(here / "pictures" / name)
    settings = [
        f"model.pretrained={write_vision_model(here / 'resnet')}",
        "optimizer.lr=0.02",
        "train.epochs=12",
    ]
    run = run_example("classify_pictures", *settings)
    assert (run.folder.read_any_job().data.crop_size, run.summary["validation"]["accuracy"]) == (16, 1)
    assert_unmoved_by_kills("classify_pictures", run, *settings)
    assert tool("predict", run.out, "pictures").split() == ["blue"] * 30 + ["green"] * 30 + ["red"] * 30
    sort = transformers.pipeline("image-classification", f"{run.out}/model")
    assert sort("pictures/green/1.png")[0]["label"] == "green"


def test_pretrain(here):
    write_text(here / "web.txt", 400, 0)
    (here / "books.txt").write_text("\n\n".join(f"chapter {number} " * 90 for number in range(100)))
    settings = ["data.tokenizer=bytes", "data.max_length=64", "train.tokens=20000", "data.validation=0.05"]
    settings += [
        "model.config.hidden_size=16",
        "model.loss_chunk_tokens=100",
        "data.weights_from_step={12=[0,1]}",
    ]
    run = run_example("pretrain", *settings)
    assert run.metrics[-2]["tokens"] < 20000 <= run.metrics[-1]["tokens"]
    assert run.metrics[12]["lr_factor"] == 1 > 0.4 > run.metrics[-1]["lr_factor"]
    web = 0.75 * run.metrics[10]["tokens"] / run.metrics[-1]["tokens"]
    assert run.summary["data"]["token_shares"]["web"] == pytest.approx(web, abs=0.01)
    model, figures = f"{run.out}/model", run.summary["validation"]
    assert figures["books/loss"] < figures["loss"] < figures["web/loss"]
    assert transformers.AutoModelForCausalLM.from_pretrained(model).config._attn_implementation == "sdpa"
    assert_unmoved_by_kills("pretrain", run, *settings)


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


def test_two_towers(here):
    write_views(here / "views.csv", 6000)
    run = run_example("two_towers")
    (user,) = load_model(run.out).predict([{"item": None, "history": [1, 5, 9]}])
    paceline("export", run.out, "--values", "--to=index")
    items = [
        json.loads(line)["value"] for line in Path("index/tables/items.values.jsonl").read_text().splitlines()
    ]
    nearest = (load_file("index/tables/items.safetensors")["weights"] @ torch.tensor(user)).topk(6).indices
    assert {int(items[at]) % 4 for at in nearest} == {1}


def test_history(here):
    write_views(here / "views.csv", 4000)
    assert run_example("history").summary["validation"]["user_auc"] > 0.95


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
