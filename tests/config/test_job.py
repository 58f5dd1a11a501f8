import codecs
import inspect
import re

import pytest

from paceline.base.errors import InputError
from paceline.config.job import Job, Replicas
from paceline.config.load import dump_job, load_data, load_job
from paceline.config.optimizer import CLASSES, OptimizerConfig
from paceline.config.resolve import resolve
from paceline.config.tensor_spec import TensorSpec
from paceline.config.train import TrainConfig

MINIMAL = '[data]\npath = "é.txt"\n[model]\nrecipe = "lm"\n[train]\nsteps = 10\n'


@pytest.fixture
def path(tmp_path):
    (tmp_path / "job.toml").write_text(MINIMAL)
    return tmp_path / "job.toml"


def test_defaults_paths_and_overrides(path):
    overrides = [
        "model.pretrained=org/name",
        "optimizer.name=AdamW",
        "optimizer.betas=[0.5, 0.6]",
        "data.shuffle=false",
    ]
    job = load_job(path, overrides)
    assert (job.out, job.train.batches_per_step) == (str(path.parent / "runs/job"), 4)
    assert (job.data.path, job.data.tokenizer, job.data.shuffle) == (
        str(path.parent / "é.txt"),
        "org/name",
        False,
    )
    assert (job.optimizer.name, job.optimizer.model_extra) == ("adamw", {"betas": [0.5, 0.6]})
    (path.parent / "sub").mkdir()
    (path.parent / "sub/copy.toml").write_text(dump_job(job))
    assert load_job(path.parent / "sub/copy.toml") == job


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + MINIMAL.encode(),
        MINIMAL.encode("utf-16"),
        MINIMAL.replace("\n", "\r\n").encode(),
        MINIMAL.replace("\n", "\r").encode(),
    ],
)
def test_a_file_as_editors_save_it(path, saved):
    clean = load_job(path)
    path.write_bytes(saved)
    assert load_job(path) == clean


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sed=1", "unknown key 'sed'. Did you mean 'seed'?"),
        ("replicas.trainers=2", "replicas: unknown key 'trainers'. Did you mean 'trainer'?"),
        ("train.steps=0", "train.steps: should be greater than 0, not 0"),
        ("train.steps=1,000", "train.steps: should be a whole number, not '1,000'"),
        ("steps=5", "job.toml: steps belongs under [train], as train.steps"),
        ("train.batch_size=8", "train: batch_size belongs under [data]"),
        ("train.lr=0.1", "train: lr belongs under [optimizer]"),
        ("model.epochs=2", "model: epochs belongs under [train]"),
        ("optimizer.seed=1", "optimizer: seed belongs above the first [section]"),
        ("data.mix.path=a.txt", "head each entry with [[data.mix]]"),
        ("data.validation=10%", "as a number, such as 0.1"),
        ("data.path=0.5", "data.path: should name a file"),
        ("out=", "out: is empty"),
        ("train.steps=true", "steps: takes a number, not true"),
        ("train.epochs=true", "epochs: takes a number, not true"),
        ("train={}", "set steps or epochs"),
        ('train={steps=1, mode="allreduce", device="mps"}', 'train.device = "cpu"'),
        ("transport=udp", "'auto', 'tcp' or 'bus'"),
        ("optimizer.name=adamx", "Did you mean 'adamax'?"),
        ("optimizer.name=LBFGS", "computes the loss again"),
        ("optimizer.decay_steps=5", "need schedule"),
        ('optimizer.weight_decay="0.1"', 'optimizer: weight_decay should be a number, not "0.1"'),
        ("optimizer.lr=true", "lr should be a number, not true"),
        ("optimizer.left.betas=0.9", "betas should be a list of numbers, not 0.9"),
        ('optimizer.groups=[{match="*", amsgrad="false"}]', 'amsgrad should be true or false, not "false"'),
        ("optimizer.shedule=cosine", "unknown key 'shedule'. Did you mean 'schedule'?"),
        ("model.recipe=llm", "Did you mean 'lm'?"),
        ("train.steps.x=1", "steps is not a table"),
        ("steps", "is not KEY=VALUE"),
    ],
)
def test_a_mistake_is_named_with_its_fix(path, override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_job(path, [override])


@pytest.mark.parametrize("name", CLASSES)
def test_each_default_of_torch_is_taken_and_refused_in_quotes(name):
    import torch

    signature = inspect.signature(getattr(torch.optim, CLASSES[name])).parameters
    defaults = {key: each.default for key, each in signature.items() if key != "params"}
    OptimizerConfig.parse({"name": name, **defaults})
    for key in defaults.keys() - {"adjust_lr_fn"}:
        with pytest.raises(InputError, match=f"{key} should be"):
            OptimizerConfig.parse({"name": name, key: "1"})


def test_a_users_recipe_may_give_its_options_and_optimizers_any_name(path):
    job = load_job(path, ["model.recipe=own.py:Own", "model.classes=3", "optimizer.train.lr=0.1"])
    assert (job.model.options, job.optimizer.model_extra) == ({"classes": 3}, {"train": {"lr": 0.1}})


def test_bad_toml_shows_its_line(path):
    path.write_text(MINIMAL.replace('"lm"', "\u201clm\u201d"))
    with pytest.raises(InputError, match=r"line 4(?s:.*)recipe = (?s:.*)plain space or quote"):
        load_job(path)


def test_a_service_needs_only_its_own_sections(path):
    path.write_text('seed = 3\n[data]\npath = "a.txt"')
    assert load_data(path)[0] == 3


def test_threads_and_decay_are_frozen_at_the_first_launch(path, monkeypatch):
    monkeypatch.setattr("paceline.config.resolve.cores", lambda: 16)
    decay = ["optimizer.schedule=linear", "optimizer.min_lr_ratio=0.1"]
    first = resolve(load_job(path, decay))
    monkeypatch.setattr("paceline.config.resolve.cores", lambda: 2)
    free = ["train.steps=20", "replicas.params=3", "transport=bus", "train.checkpoint_every=7"]
    later = resolve(load_job(path, [*decay, *free]), first)
    assert (later.train.threads, later.optimizer.decay_steps) == (4, 10)
    with pytest.raises(InputError, match=r'optimizer.schedule: "linear" -> "constant"'):
        resolve(load_job(path), first, default_optimizer={})


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("linear", [0.5, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        ("cosine", [0.5, 1, 1, 0.8828, 0.6, 0.3172, 0.2, 0.2]),
    ],
)
def test_warm_up_and_decay(schedule, factors):
    optimizer = OptimizerConfig(schedule=schedule, warmup_steps=2, decay_steps=6, min_lr_ratio=0.2)
    assert [optimizer.lr_factor(step) for step in range(1, 9)] == pytest.approx(factors, abs=1e-4)


def test_the_manual_lists_every_key(pytestconfig):
    page = (pytestconfig.rootpath / "docs/job-file.md").read_text()
    keys = {key for section in (Job, OptimizerConfig, TrainConfig, Replicas) for key in section.model_fields}
    assert {key for key in keys if f"`{key}`" not in page and f"`[{key}]`" not in page} == set()


def test_a_table_has_the_same_settings_however_they_are_spelt(path):
    plain = load_job(path, ["tables.items.dim=17", "tables.items.optimizer=adam", "tables.items.lr=1.0"])
    other = load_job(path, ['tables.items={dim="17", optimizer="Adam", lr=1, max_bytes=1000}'])
    assert plain.tables == {"items": {"dim": 17, "optimizer": "adam", "lr": 1.0}}
    assert plain.fingerprint() == other.fingerprint() != load_job(path).fingerprint()


def test_a_named_optimizer_of_another_class_inherits_only_the_learning_rate():
    named = {"left": {"eps": 0.2}, "right": {"name": "SGD", "momentum": 0.5}}
    optimizer = OptimizerConfig.parse({"lr": 0.1, "eps": 0.1, **named})
    tensors = tuple(TensorSpec(name=name, dtype="float32", shape=(1,), owner=name) for name in named)
    assert [tensor.optimizer for tensor in optimizer.configure(tensors)] == [
        {"lr": 0.1, "eps": 0.2},
        {"name": "sgd", "lr": 0.1, "momentum": 0.5},
    ]
    with pytest.raises(InputError, match=r"optimizer\.right: no trained parameter"):
        optimizer.configure(tensors[:1])
    with pytest.raises(InputError, match="clip_norm holds for all parameters"):
        OptimizerConfig.parse({"left": {"clip_norm": 1.0}})


def test_steps_at_a_learning_rate_of_zero_are_refused(path):
    first = resolve(load_job(path, ["optimizer.schedule=cosine"]))
    with pytest.raises(InputError, match=r"decays to 0 after step 10.*init_from"):
        resolve(load_job(path, ["optimizer.schedule=cosine", "train.steps=11"]), first)
    with pytest.raises(InputError, match=r"decays to 0 after step 5.*Raise optimizer\.decay_steps"):
        resolve(load_job(path, ["optimizer.schedule=linear", "optimizer.decay_steps=5"]))


@pytest.mark.parametrize(
    "text",
    [f"a = {'[' * 5000}{']' * 5000}", f"a = {'{b = ' * 5000}1{'}' * 5000}", f"[{'a.' * 5000}a]"],
    ids=["lists", "inline tables", "headers"],
)
def test_a_file_that_nests_too_deep_is_refused(path, text):
    path.write_text(text)
    with pytest.raises(InputError, match="more than 32 deep"):
        load_job(path)


def test_a_huge_file_is_refused_unread(path):
    with path.open("r+b") as file:
        file.truncate(2 << 30)
    with pytest.raises(InputError, match="is over 8 MiB, so it is no job file"):
        load_job(path)


@pytest.mark.parametrize(
    ("gpus", "train", "expected"),
    [
        (0, {}, ("sync", 4)),
        (8, {}, ("allreduce", 8)),
        (3, {}, ("allreduce", 6)),
        (8, {"mode": "sync", "batches_per_step": 2}, ("sync", 2)),
        (8, {"device": "cpu"}, ("sync", 4)),
    ],
)
def test_gpus_decide_the_default_mode_and_a_run_keeps_its_own(monkeypatch, gpus, train, expected):
    values = {"out": "run", "data": {"path": "a"}, "model": {"recipe": "lm"}, "train": {"steps": 1, **train}}
    monkeypatch.setattr("paceline.config.job.gpus", lambda: gpus)
    first = resolve(Job.parse(values))
    monkeypatch.setattr("paceline.config.job.gpus", lambda: 5)
    for job in (first, resolve(Job.parse(values), first)):
        assert (job.train.mode, job.train.batches_per_step) == expected
