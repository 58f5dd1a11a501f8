"""The `ctr` recipe: DeepFM, for the chance that a row of a table has the label 1.

All columns share one sparse table, since a key already names its column. A row of it is a key's own weight
followed by its factors, so a batch takes one pull.
"""

from itertools import pairwise
from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import nn
from torch.nn import functional

from paceline.base.errors import InputError
from paceline.model.embedding import Embedding
from paceline.model.options import RecipeOptions
from paceline.model.recipe import Auc, Batch, Recipe
from paceline.model.row_checks import check_labels

TABLE = "features"


class CtrOptions(RecipeOptions):
    hidden: list[PositiveInt] = Field(default_factory=lambda: [64, 32])
    dropout: float = Field(default=0.0, ge=0, lt=1)


class DeepFM(nn.Module):
    def __init__(self, features: Embedding, fields: int, numeric: int, options: CtrOptions) -> None:
        super().__init__()
        self.features = features
        self.linear = nn.Linear(2 * numeric, 1, bias=False) if numeric else None
        widths = [fields * (features.embedding_dim - 1) + 2 * numeric, *options.hidden]
        layers = [(nn.Linear(*pair), nn.ReLU(), nn.Dropout(options.dropout)) for pair in pairwise(widths)]
        self.deep = nn.Sequential(*(each for layer in layers for each in layer), nn.Linear(widths[-1], 1))

    def forward(self, batch: Batch) -> torch.Tensor:
        """Logits."""
        singles, starts = batch["keys"], batch["bag_offsets"]
        (rows, columns), bags, device = singles.shape, starts.shape[1], singles.device
        sizes = starts.flatten().diff(append=starts.new_tensor([len(batch["bag_keys"])]))
        bag = torch.arange(rows * bags, device=device).repeat_interleave(sizes)
        owners = torch.cat(
            [torch.arange(rows, device=device).repeat_interleave(columns), bag // max(bags, 1)]
        )
        clicks = batch["labels"][owners] if self.training else None
        vectors = self.features(torch.cat([singles.flatten(), batch["bag_keys"]]), clicks)
        # A bag's values count by their weights, and a long bag no more than a short one.
        scales = functional.pad(
            batch["bag_weights"] * sizes[bag].float().rsqrt(), (rows * columns, 0), value=1
        )
        weights, factors = (vectors * scales[:, None]).tensor_split([1], dim=1)

        pairs = _sum_by(factors, owners, rows).square() - _sum_by(factors.square(), owners, rows)
        logits = _sum_by(weights, owners, rows)[:, 0] + pairs.sum(1) / 2
        width, numbers = factors.shape[1], torch.cat([batch["numeric"], batch["missing"]], dim=1)
        fields = (
            factors[: rows * columns].reshape(rows, columns * width),
            _sum_by(factors[rows * columns :], bag, rows * bags).reshape(rows, bags * width),
        )
        logits = logits + self.deep(torch.cat([*fields, numbers], dim=1))[:, 0]
        result: torch.Tensor = logits + self.linear(numbers)[:, 0] if self.linear else logits
        return result


class ClickThrough(Recipe):
    def build(self) -> nn.Module:
        data = self.data
        if data.kind != "table" or data.label is None:
            raise InputError('the ctr recipe needs data.kind = "table", and a column in data.label')
        options = CtrOptions.of(self.options)
        features = Embedding(self.tables, TABLE)
        if features.embedding_dim < 2:
            raise InputError(f"tables.{TABLE}.dim must be at least 2: a key's weight, and its factors")
        return DeepFM(features, len(data.single_valued) + len(data.multi_valued), len(data.numeric), options)

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        return _log_loss(model(batch), batch["labels"])

    def evaluate(self, model: nn.Module, batch: Batch) -> dict[str, torch.Tensor | Auc]:
        logits = model(batch)
        return {"loss": _log_loss(logits, batch["labels"]), "auc": Auc(logits, batch["labels"])}

    def predict(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        return torch.sigmoid(model(batch))

    def default_optimizer(self) -> dict[str, Any]:
        return {"name": "adam", "lr": 1e-3}

    def default_tables(self) -> dict[str, dict[str, Any]]:
        return {TABLE: {"dim": 17, "optimizer": "adagrad", "lr": 0.05}}


def _sum_by(values: torch.Tensor, groups: torch.Tensor, count: int) -> torch.Tensor:
    return values.new_zeros(count, values.shape[1]).index_add(0, groups, values)


def _log_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    check_labels(labels)
    return functional.binary_cross_entropy_with_logits(logits, labels)
