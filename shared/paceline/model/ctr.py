"""The `ctr` recipe: DeepFM or DCN-v2, for the chance that a row of a table has the label 1.

All columns share one sparse table, since a key already names its column. A row of it is a key's own weight
followed by its factors, so a batch takes one pull.
"""

from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import nn
from torch.nn import functional

from paceline.base.errors import InputError
from paceline.model.embedding import Embedding
from paceline.model.metrics import weighted_auc
from paceline.model.options import RecipeOptions
from paceline.model.recipe import Auc, Batch, Recipe
from paceline.model.row_checks import check_labels

TABLE = "features"


class CtrOptions(RecipeOptions):
    architecture: Literal["deepfm", "dcn_v2"] = "deepfm"
    cross_layers: PositiveInt = 2
    group: str | None = None
    """A column by which to report `group_auc`."""
    hidden: list[PositiveInt] = Field(default_factory=lambda: [64, 32])
    dropout: float = Field(default=0.0, ge=0, lt=1)


class CrossNetwork(nn.Module):
    def __init__(self, width: int, layers: int, labels: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.head = nn.Linear(width, labels, bias=False)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        crossed = inputs
        for layer in self.layers:
            crossed = inputs * layer(crossed) + crossed
        logits: torch.Tensor = self.head(crossed)
        return logits


class ClickModel(nn.Module):
    def __init__(
        self, features: Embedding, fields: int, numeric: int, labels: int, options: CtrOptions
    ) -> None:
        super().__init__()
        self.features = features
        self.linear = nn.Linear(2 * numeric, labels, bias=False) if numeric else None
        widths = [fields * (features.embedding_dim - 1) + 2 * numeric, *options.hidden]
        layers = [(nn.Linear(*pair), nn.ReLU(), nn.Dropout(options.dropout)) for pair in pairwise(widths)]
        self.deep = nn.Sequential(
            *(each for layer in layers for each in layer), nn.Linear(widths[-1], labels)
        )
        self.cross = (
            CrossNetwork(widths[0], options.cross_layers, labels)
            if options.architecture == "dcn_v2"
            else None
        )
        # The keys' own terms serve every label, each to a degree that it learns.
        self.shares = nn.Parameter(torch.ones(labels)) if labels > 1 else None

    def forward(self, batch: Batch) -> torch.Tensor:
        """Logits, shaped as the labels are."""
        singles, starts = batch["keys"], batch["bag_offsets"]
        (rows, columns), bags, device = singles.shape, starts.shape[1], singles.device
        sizes = starts.flatten().diff(append=starts.new_tensor([len(batch["bag_keys"])]))
        bag = torch.arange(rows * bags, device=device).repeat_interleave(sizes)
        owners = torch.cat(
            [torch.arange(rows, device=device).repeat_interleave(columns), bag // max(bags, 1)]
        )
        clicks = batch["labels"].view(rows, -1)[owners, 0] if self.training else None
        vectors = self.features(torch.cat([singles.flatten(), batch["bag_keys"]]), clicks)
        # A bag's values count by their weights, and a long bag no more than a short one.
        scales = functional.pad(
            batch["bag_weights"] * sizes[bag].float().rsqrt(), (rows * columns, 0), value=1
        )
        weights, factors = (vectors * scales[:, None]).tensor_split([1], dim=1)

        if self.cross:
            logits = _sum_by(weights, owners, rows)
        else:
            pairs = _sum_by(factors, owners, rows).square() - _sum_by(factors.square(), owners, rows)
            logits = _sum_by(weights, owners, rows) + pairs.sum(1, keepdim=True) / 2
        logits = logits if self.shares is None else logits * self.shares
        width, numbers = factors.shape[1], torch.cat([batch["numeric"], batch["missing"]], dim=1)
        fields = (
            factors[: rows * columns].reshape(rows, columns * width),
            _sum_by(factors[rows * columns :], bag, rows * bags).reshape(rows, bags * width),
        )
        logits = logits + self.deep(inputs := torch.cat([*fields, numbers], dim=1))
        logits = logits + self.cross(inputs) if self.cross else logits
        result: torch.Tensor = logits + self.linear(numbers) if self.linear else logits
        return result.squeeze(1)


class ClickThrough(Recipe):
    def build(self) -> nn.Module:
        data = self.data
        if data.kind != "table" or data.label is None:
            raise InputError('the ctr recipe needs data.kind = "table", and a column in data.label')
        options = CtrOptions.of(self.options)
        features = Embedding(self.tables, TABLE)
        if features.embedding_dim < 2:
            raise InputError(f"tables.{TABLE}.dim must be at least 2: a key's weight, and its factors")
        if options.group not in (None, *data.single_valued, *(data.extra_columns or ())):
            raise InputError(f"model.group: list {options.group!r} in data.categorical or data.extra_columns")
        fields = len(data.single_valued) + len(data.multi_valued)
        return ClickModel(features, fields, len(data.numeric), len(data.label_columns), options)

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        logits = model(batch)
        if self.data.is_endless:
            self._log_auc(logits.detach(), batch)
        return _log_loss(logits, batch)

    def weight(self, batch: Batch) -> float:
        return float(batch["weights"].sum()) if "weights" in batch else super().weight(batch)

    def evaluate(self, model: nn.Module, batch: Batch) -> dict[str, torch.Tensor | Auc]:
        aucs = self._aucs(logits := model(batch), batch)
        if group := self.options.get("group"):
            groups = (
                batch[group] if group in batch else batch["keys"][:, self.data.single_valued.index(group)]
            )
            aucs |= {
                f"{name.removesuffix('auc')}group_auc": each._replace(groups=groups)
                for name, each in aucs.items()
            }
        return {"loss": _log_loss(logits, batch), **aucs}

    def predict(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        return torch.sigmoid(model(batch))

    def default_optimizer(self) -> dict[str, Any]:
        return {"name": "adam", "lr": 1e-3}

    def default_tables(self) -> dict[str, dict[str, Any]]:
        return {TABLE: {"dim": 17, "optimizer": "adagrad", "lr": 0.05}}

    def _aucs(self, logits: torch.Tensor, batch: Batch) -> dict[str, Auc]:
        names = [f"{each}_auc" for each in self.data.label_columns] if logits.ndim > 1 else ["auc"]
        scores, labels = (each.view(len(logits), -1) for each in (logits, batch["labels"]))
        return {
            name: Auc(scores[:, at], labels[:, at], batch.get("weights")) for at, name in enumerate(names)
        }

    def _log_auc(self, logits: torch.Tensor, batch: Batch) -> None:
        for name, (scores, labels, weights, _) in self._aucs(logits, batch).items():
            rows = [
                each.float().cpu().numpy()
                for each in (scores, labels, torch.ones_like(labels) if weights is None else weights)
            ]
            if (
                auc := weighted_auc(rows[0], rows[1] > 0.5, rows[2], np.zeros(len(scores), np.int64))
            ) is not None:
                self.log(**{name: auc})


def _sum_by(values: torch.Tensor, groups: torch.Tensor, count: int) -> torch.Tensor:
    return values.new_zeros(count, values.shape[1]).index_add(0, groups, values)


def _log_loss(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    check_labels(labels := batch["labels"])
    if "weights" not in batch:
        return functional.binary_cross_entropy_with_logits(logits, labels)
    losses = functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    return (losses.view(len(labels), -1).mean(1) * batch["weights"]).sum() / batch["weights"].sum()
