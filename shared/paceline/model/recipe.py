"""A recipe is plain PyTorch: a model and its loss. It knows nothing of workers, shards or faults."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from paceline.base.errors import InputError
from paceline.checkpoint.weights_file import WEIGHTS_FILE
from paceline.config.data import DataConfig
from paceline.data.class_names import find_classes
from paceline.model.sparse_tables import JobTables

Batch = dict[str, torch.Tensor]
ReadTensors = Callable[[str], dict[str, torch.Tensor]]
"""Takes the name of a safetensors file."""


class Auc(NamedTuple):
    """A value of `Recipe.evaluate` that is not a mean: the AUC of all validation batches' rows together."""

    scores: torch.Tensor
    labels: torch.Tensor
    """1 for a positive, and 0 for a negative."""
    weights: torch.Tensor | None = None
    groups: torch.Tensor | None = None
    """Whole numbers or keys. With them it is the mean of the groups' AUCs, by the groups' weights."""


class F1(NamedTuple):
    """A value of `Recipe.evaluate` that is not a mean: the macro F1 of all validation batches' rows."""

    predictions: torch.Tensor
    labels: torch.Tensor
    """Both are the numbers of classes."""


class Perplexity(NamedTuple):
    """A value of `Recipe.evaluate` that is not a mean: e to the power of all batches' mean `loss`."""

    loss: torch.Tensor | float


class _StepNumber:
    """Unlike a property, it gives way to an attribute of the same name that a subclass sets."""

    def __get__(self, recipe: "Recipe | None", kind: type) -> int:
        return recipe._step if recipe else 0


class Recipe(ABC):
    """Subclass it, and name the class in the job file as `recipe = "my_file.py:MyRecipe"`.

    Any trainer may compute any batch, more than once. So the methods must depend only on their arguments and
    on the global random generators, which are seeded for them. State belongs in the model's buffers.

    A job makes the instance. To try a recipe by hand, pass it the keys of `[model]` and `[data]` as dicts.
    """

    tables: JobTables
    """Where an embedding's rows come from: `paceline.Embedding(self.tables, "NAME")`, in `build`."""
    step = _StepNumber()
    """The step that the batch in hand is for, from 1. Outside of training, that of the weights."""
    _step = 1
    _classes: list[str] | None = None

    def __init__(
        self, options: Mapping[str, Any] | None = None, data: DataConfig | Mapping[str, Any] | None = None
    ) -> None:
        self.options = dict(options or {})
        """The keys of `[model]`, other than `recipe`."""
        self._logged: dict[str, Any] = {}
        self._data = DataConfig.parse(dict(data)) if isinstance(data, Mapping) else data

    @property
    def data(self) -> DataConfig:
        """The job's `[data]` section, with each key as an attribute."""
        if self._data is None:
            raise InputError(f"{type(self).__name__} needs the job's data settings; pass it `data`")
        return self._data

    def class_names(self) -> list[str]:
        """The names of the data's labels, in order: `data.classes`, or else those in the training data."""
        self._classes = self._classes or find_classes(self.data)
        return self._classes

    def log(self, **figures: float | torch.Tensor) -> None:
        """In `loss`, add means over the batch to the step's metrics."""
        self._logged.update(figures)

    @abstractmethod
    def build(self) -> torch.nn.Module:
        """A new model. `torch.manual_seed(seed)` has just been called."""

    @abstractmethod
    def loss(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor | Mapping[str, torch.Tensor]:
        """The batch's mean loss, or a dict of them by optimizer. Each trains its own parameters."""

    def weight(self, batch: Batch) -> float:
        """How many targets the loss is the mean of. A step's batches count by their weights."""
        return len(next(iter(batch.values())))

    def evaluate(
        self, model: torch.nn.Module, batch: Batch
    ) -> Mapping[str, float | torch.Tensor | Auc | F1 | Perplexity]:
        """Means over a validation batch, `loss` among them."""
        loss = self.loss(model, batch)
        return name_losses(loss) if isinstance(loss, Mapping) else {"loss": loss}

    def default_optimizer(self) -> dict[str, Any]:
        """The `[optimizer]` section for a job that has none."""
        return {"name": "adamw", "lr": 1e-3}

    def default_tables(self) -> dict[str, dict[str, Any]]:
        """The settings of its sparse tables, by name. `[tables.NAME]` overrides them key by key."""
        return {}

    def optimizer_of(self, name: str) -> str:
        """The optimizer that a parameter belongs to. By default, it is named as the model's child is."""
        return name.partition(".")[0]

    def optimizer_overrides(self, name: str, parameter: torch.nn.Parameter) -> dict[str, Any]:
        """The optimizer's arguments that differ for this parameter."""
        return {}

    def export(self, model: torch.nn.Module, folder: Path) -> None:  # noqa: B027
        """Write whatever belongs beside `model.safetensors`, which Paceline writes itself."""

    def predict(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor | Sequence[str]:
        """What `paceline predict` prints: a text, a number or a row of numbers for each row of the batch."""
        raise InputError(f"{type(self).__name__} cannot predict; give it a `predict` method")

    def sample(
        self, model: torch.nn.Module, *, prompt: str, length: int, temperature: float
    ) -> str | torch.Tensor:
        """What `paceline sample` shows: text, or pictures of [count, channels, height, width] in [-1, 1]."""
        raise InputError(f"{type(self).__name__} cannot sample; give it a `sample` method")

    def preview(self, model: torch.nn.Module) -> str | torch.Tensor | None:
        """A quick sample for the run's `samples/`, whenever a validation is due. Its seed stays the same."""
        return None

    def _inputs(self) -> dict[str, str]:
        """Digests of the files that `build` has read, which a run is held to, by what to call them."""
        return {}

    def _convert_weights(self, model: torch.nn.Module) -> bytes | None:
        """model.safetensors, if others expect it in another form than the `state_dict`'s."""
        return None

    def _load_weights(self, model: torch.nn.Module, read: ReadTensors) -> None:
        """From a model's folder. Raises RuntimeError if they do not fit."""
        model.load_state_dict(read(WEIGHTS_FILE))


def name_losses(losses: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """As the metrics show them: each by itself, and their sum as `loss`."""
    total = torch.stack([loss.reshape(()).float() for loss in losses.values()]).sum()
    return {"loss": total, **{f"{name}_loss": loss for name, loss in losses.items()}}
