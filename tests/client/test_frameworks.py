"""A Loader in the loops of accelerate, transformers' Trainer and Lightning, with a resume in each."""

import json
import os
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

from paceline.base.errors import InputError
from tests.client import frameworks
from tests.client.frameworks import Noting, accelerate_steps, names_in, new_loader
from tests.data.samples import as_jsonl, write
from tests.ports import free_port

NAMES = [f"r{number}" for number in range(18)]


@pytest.fixture(autouse=True)
def own_environment():
    """These frameworks set variables as they load, which would make every later start cold."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / "a.jsonl", as_jsonl(NAMES))


def plain_epochs(data, count):
    loader = new_loader(data)
    return [names_in(batch["input_ids"]) for _ in range(count) for batch in loader]


def test_accelerate_resumes_at_every_step(data):
    whole = accelerate_steps(data)
    assert [names for names, _ in whole] == plain_epochs(data, 2)
    for done, (_, state) in enumerate(whole, 1):
        assert accelerate_steps(data, state) == whole[done:]


def test_the_processes_of_accelerate_share_a_whole_epoch_and_resume(data, tmp_path):
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    processes = [
        subprocess.Popen(
            [sys.executable, frameworks.__file__, data, tmp_path / f"{rank}.json"],
            env=os.environ | group | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"},
        )
        for rank in "01"
    ]
    assert [process.wait() for process in processes] == [0, 0]
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01"]
    assert sorted(name for steps, _ in ranks for step in steps for name in step) == sorted(NAMES)
    for steps, rests in ranks:
        assert rests == [steps[1:], steps[2:]]


def test_trainer_gets_rows_and_resumes_in_a_later_epoch(data, tmp_path):
    from transformers import Trainer, TrainingArguments

    def train(checkpoint=None):
        arguments = TrainingArguments(
            tmp_path / "out",
            max_steps=10,
            per_device_train_batch_size=3,
            save_steps=4,
            eval_strategy="steps",
            eval_steps=5,
            use_cpu=True,
            report_to=[],
        )
        model, validation = Noting(), new_loader(write(tmp_path / "b.jsonl", as_jsonl(["held"])))
        Trainer(model, arguments, train_dataset=new_loader(data), eval_dataset=validation).train(checkpoint)
        return model.seen

    whole = train()
    assert whole[5] == whole[11] == ["held"]
    rows = [name for step in whole for name in step if name != "held"]
    assert rows == [name for batch in plain_epochs(data, 2) for name in batch][:30]
    assert train(str(tmp_path / "out/checkpoint-8")) == whole[9:]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("limit", [None, 2, 7])
def test_lightning_resumes_at_every_step(data, tmp_path, limit):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.validated = Noting(), []

        def training_step(self, batch):
            return self.model(batch["input_ids"], batch["labels"])

        def validation_step(self, batch):
            self.validated += names_in(batch["input_ids"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(checkpoint=None, wrap=lambda loader: loader):
        saving = [
            ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1),
            ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1),
        ]
        module = Module()
        lightning.Trainer(
            accelerator="cpu",
            max_epochs=3,
            limit_train_batches=limit,
            logger=False,
            enable_progress_bar=False,
            callbacks=None if checkpoint else saving,
            enable_checkpointing=not checkpoint,
        ).fit(
            module,
            wrap(new_loader(data)),
            new_loader(data),
            ckpt_path=checkpoint and tmp_path / f"{checkpoint}.ckpt",
        )
        return module

    whole = fit()
    length = min(limit or 5, 5)
    assert whole.model.seen == [names for at, names in enumerate(plain_epochs(data, 3)) if at % 5 < length]
    if limit != 7:  # Lightning does not validate after an epoch that ends before its limit.
        assert sorted(whole.validated[8:]) == sorted(NAMES * 3)  # After the two batches of its sanity check.
    for checkpoint, done in {
        **{f"step={step}": step for step in range(1, 2 * length + 2)},
        "epoch=0": length,
        "epoch=1": 2 * length,
    }.items():
        assert fit(checkpoint).model.seen == whole.model.seen[done:], checkpoint
    wrap = partial(DataLoader, batch_size=None)
    for file in tmp_path.glob("*.ckpt"):
        file.unlink()
    assert fit(wrap=wrap).model.seen == whole.model.seen
    assert fit("epoch=0", wrap).model.seen == whole.model.seen[length:]
    with pytest.raises(InputError, match="Give it the Loader itself"):
        fit("step=1", wrap)
