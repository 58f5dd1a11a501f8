"""Recipes for the system tests. They are tiny, and have everything that could disturb a result."""

import os
import random
import signal
import time
import weakref
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import paceline


class Model(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.embedding = nn.Embedding(257, width)
        self.mix = nn.Linear(width, 131)
        self.norm = nn.BatchNorm1d(131, affine=False)
        self.back = nn.Linear(131, width)
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.sometimes = nn.Linear(width, width)
        self.never = nn.Linear(width, 3)
        self.head = nn.Linear(width, 257, bias=False)
        self.head.weight = self.embedding.weight
        self.dropout = dropout
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, ids):
        states = self.embedding(ids).flatten(0, 1)
        hidden = nn.functional.dropout(self.norm(self.mix(states).tanh()), self.dropout, self.training)
        states = states + self.frozen(self.back(hidden))
        if ids[:, :4].sum() % 5 == 0:
            states = states + self.sometimes(states)
        if self.dropout and self.training:
            states = states * random.uniform(0.99, 1.01)
        return self.head(states)


class Tiny(paceline.Recipe):
    def build(self):
        return Model(self.options.get("width", 37), self.options.get("dropout", 0.2))

    def loss(self, model, batch):
        return nn.functional.cross_entropy(
            model(batch["input_ids"][:, :-1]), batch["labels"][:, 1:].flatten()
        )

    def weight(self, batch):
        return int((batch["labels"][:, 1:] != -100).sum())

    def optimizer_overrides(self, name, parameter):
        return {"weight_decay": 0.0} if name.endswith("bias") else {}

    def export(self, model, folder):
        (folder / "width.txt").write_text(str(model.embedding.embedding_dim))


class Steered(Tiny):
    """Validates best near step 10."""

    def loss(self, model, batch):
        self.log(seen_step=self.step)
        return super().loss(model, batch)

    def evaluate(self, model, batch):
        return {"loss": self.loss(model, batch), "distance": abs(self.step - 10)}


class Poisoned(Tiny):
    """Misbehaves as `options["poison"]` says, on any batch that holds a `~`."""

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        if not (batch["input_ids"] == ord("~")).any():
            return loss
        match self.options["poison"]:
            case "raise":
                raise RuntimeError("a tilde!")
            case "crash":
                os.kill(os.getpid(), signal.SIGABRT)
            case "nan":
                return loss * torch.nan
            case "nan-gradient":
                return loss + (model.mix.bias - model.mix.bias.detach()).abs().sum().sqrt()
        raise AssertionError


class InPlace(Tiny):
    def loss(self, model, batch):
        model.mix.weight.data.clamp_(-0.01, 0.01)
        return super().loss(model, batch)


class Averaging(Tiny):
    """Keeps a moving average in a frozen layer."""

    def loss(self, model, batch):
        model.frozen.weight.data.lerp_(model.sometimes.weight.data, 0.01)
        return super().loss(model, batch)


class LaterInPlace(Tiny):
    batches = 0

    def loss(self, model, batch):
        self.batches += 1
        model.mix.weight.data.mul_(1 if self.batches < 5 else 0.99)
        return super().loss(model, batch)


class Fallible(Tiny):
    """In a process that has a file `wrong-PID` beside this one, the gradient is a little off, or NaN."""

    def loss(self, model, batch):
        loss, marker = super().loss(model, batch), Path(__file__).with_name(f"wrong-{os.getpid()}")
        if marker.exists() and loss.requires_grad:
            loss.register_hook(lambda gradient: gradient * float(marker.read_text() or 1.001))
        return loss


class Counter(Tiny):
    """Its loss depends on how many batches this process has seen."""

    batches = 0

    def loss(self, model, batch):
        self.batches += 1
        return super().loss(model, batch) * (1 + 1 / self.batches)


class Elsewhere(Tiny):
    """Computes otherwise where the variable ELSEWHERE is this trainer's number, or "all"."""

    def loss(self, model, batch):
        is_elsewhere = os.environ.get("ELSEWHERE") in (os.environ.get("LOCAL_RANK"), "all")
        return super().loss(model, batch) * (1.001 if is_elsewhere else 1)


class Paced(Fallible):
    """Takes as many seconds over a batch as the file `options["pace"]` says."""

    def loss(self, model, batch):
        time.sleep(float(Path(self.options["pace"]).read_text() or 0))
        return super().loss(model, batch)


class Bags(paceline.Recipe):
    """Uses one table twice, and another only in some batches."""

    def build(self):
        modules = {
            "one": paceline.Embedding(self.tables, "ids"),
            "many": paceline.EmbeddingBag(self.tables, "ids", "mean"),
            "rare": paceline.Embedding(self.tables, "rare"),
        }
        return nn.ModuleDict({**modules, "head": nn.Linear(4, 1)})

    def loss(self, model, batch):
        states = model.one(batch["keys"]).sum(1) * model.many(batch["bag_keys"], batch["bag_offsets"][:, 0])
        if batch["keys"][0, 0] % 2:
            states = states + model.rare(batch["keys"][:, 0])
        return nn.functional.mse_loss(model.head(states)[:, 0], batch["labels"])

    def default_tables(self):
        return {name: {"dim": 4, "init": "normal", "init_scale": 1.0} for name in ("ids", "rare")}


class Pictures(paceline.Recipe):
    def build(self):
        return nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(144, 3)
        )

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch["images"]), batch["labels"])


class Tally(paceline.Recipe):
    """Under plain SGD, a record's weight and its row rise by a fixed amount each time that it counts."""

    def build(self):
        model = nn.ModuleDict(
            {"rows": paceline.Embedding(self.tables, "rows"), "dense": nn.Embedding(9000, 1)}
        )
        nn.init.zeros_(model.dense.weight)
        return model

    def loss(self, model, batch):
        return -model.dense(batch["labels"].long() * 43).sum() - model.rows(batch["keys"]).sum()

    def default_tables(self):
        return {"rows": {"dim": 1, "optimizer": "sgd", "lr": 1.0, "init": "zeros"}}


_alive = weakref.WeakSet()


class Counted(Tally):
    def build(self):
        print(f"{len(_alive)} earlier models are alive", flush=True)
        _alive.add(model := super().build())
        return model


class Layers(Tiny):
    """Every batch uses every parameter, and no row depends on another."""

    def build(self):
        layers = [nn.Sequential(nn.Linear(21, 21), nn.Tanh()) for _ in range(2)]
        model = nn.Sequential(
            nn.Embedding(257, 21), *layers, nn.Linear(21, 257, bias=False), nn.Flatten(0, 1)
        )
        model[3].weight = model[0].weight
        return model

    def preview(self, model):
        return f"{model(torch.tensor([[1]])).argmax()}"

    def export(self, model, folder):
        (folder / "sum.txt").write_text(str(model[0].weight.sum().item()))


class Rivals(paceline.Recipe):
    """Two losses that pull the same product apart, one of them through a sparse table."""

    def build(self):
        left = nn.ModuleDict({"rows": paceline.Embedding(self.tables, "rows"), "scale": nn.Linear(1, 1)})
        return nn.ModuleDict({"left": left, "right": nn.Linear(1, 1)})

    def loss(self, model, batch):
        value = model.right(model.left.scale(model.left.rows(batch["keys"][:, 0]) + 1))
        return {"left": (value - 1).square().mean(), "right": (value + 1).square().mean()}

    default_tables = Tally.default_tables


class Starved(Tiny):
    """The first trainer to reach its tenth batch cannot allocate. `options["marker"]` is a file for that."""

    batches = 0

    def loss(self, model, batch):
        self.batches += 1
        if self.batches == 10 and not Path(self.options["marker"]).exists():
            Path(self.options["marker"]).touch()
            torch.empty(1 << 60, dtype=torch.uint8)
        return super().loss(model, batch)


class SlowExport(Tiny):
    """Writes its folder's name to the file `options["marker"]`, and never ends."""

    def export(self, model, folder):
        Path(self.options["marker"]).write_text(str(folder))
        time.sleep(3600)


class Contrastive(paceline.Recipe):
    """Each row's negatives are the other rows of its batch."""

    def build(self):
        return nn.Sequential(nn.Embedding(257, 8), nn.Linear(8, 8))

    def loss(self, model, batch):
        left, right = (model(half).mean(1) for half in batch["input_ids"].chunk(2, dim=1))
        return nn.functional.cross_entropy(left @ right.T, torch.arange(len(left)))


class Counting(Tally):
    """Its figure `late` is the share of the held-out rows whose label is 1."""

    def evaluate(self, model, batch):
        return {"loss": 0.0, "late": batch["labels"].mean()}


class Lion(torch.optim.Optimizer):
    """With state of every kind that a checkpoint must hold."""

    def __init__(self, params, lr, weight_decay, sign="soft"):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "sign": sign, "calls": 0})

    def step(self):
        for group in self.param_groups:
            group["calls"] += 1
            for weights in (each for each in group["params"] if each.grad is not None):
                state = self.state[weights]
                state["step"] = state.get("step", 0) + 1
                state["size"] = 0.9 * state.get("size", 1.0) + 0.1 * weights.grad.abs().mean(0, keepdim=True)
                mean = state.setdefault("mean", torch.zeros_like(weights)).lerp_(weights.grad, 0.1)
                update = (mean / state["size"]).tanh() if group["sign"] == "soft" else mean.sign()
                weights -= group["lr"] * update * state["step"] / group["calls"] ** 1.5


class Steep(Layers):
    """Its gradients overflow in float16 until the loss scale has come down."""

    def loss(self, model, batch):
        return 200 * super().loss(model, batch)


class Recurrent(paceline.Recipe):
    def build(self):
        layers = {
            "embed": nn.Embedding(257, 16),
            "lstm": nn.LSTM(16, 16, batch_first=True),
            "drop": nn.Dropout(0.1),
        }
        return nn.ModuleDict({**layers, "head": nn.Linear(16, 257)})

    def loss(self, model, batch):
        model.lstm.flatten_parameters()
        logits = model.head(model.drop(model.lstm(model.embed(batch["input_ids"][:, :-1]))[0]))
        return nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten())


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.never = nn.LayerNorm(width), nn.Linear(2, 2)
        self.up, self.down = nn.Linear(width, 150), nn.Linear(150, width).requires_grad_(False)

    def forward(self, states, carried):
        return states + self.down(nn.functional.dropout(self.up(self.norm(states)).tanh(), 0.1)), carried


class Winding(paceline.Recipe):
    """Layers that are skipped, repeated, checkpointed, changed in place and reached from outside."""

    weight = Tiny.weight

    def build(self):
        last = nn.Sequential(nn.Linear(97, 97), nn.ReLU(inplace=True), nn.Linear(97, 257))
        blocks = nn.ModuleList(Block(97) for _ in range(4))
        return nn.ModuleDict(
            {"embed": nn.Embedding(257, 97), "norm": nn.BatchNorm1d(257), "blocks": blocks, "last": last}
        )

    def loss(self, model, batch):
        ids = batch["input_ids"][:, :-1]
        states = carried = model.embed(ids)
        for number in (0, 1, 2, 1)[int(ids[:, :4].sum()) % 2 :]:
            states, carried = checkpoint(model.blocks[number], states, carried, use_reentrant=False)
        logits = model.norm(model.last(model.blocks[3](states, carried)[0]).flatten(0, 1))
        penalty = model.blocks[2].norm.weight.square().mean()
        return nn.functional.cross_entropy(logits, batch["labels"][:, 1:].flatten()) + penalty


class TwoLosses(Winding):
    def loss(self, model, batch):
        loss = super().loss(model, batch)
        return {"blocks": loss, "last": loss.square()}
