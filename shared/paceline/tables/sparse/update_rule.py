"""The rules that update rows: the built-in ones' layouts, and the base of a user's own."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from paceline.base.errors import InputError
from paceline.base.user_code import load_class
from paceline.config.table import TableConfig
from paceline.tables.sparse.keys import Floats
from paceline.wire.row_layout import HEAD, Accessor


class Rule(ABC):
    """A table's optimizer, in numpy. Name a subclass as `optimizer = "my_file.py:MyRule"`.

    A row's result must depend on that row alone, since which rows come together differs with the shards.
    """

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self.options = dict(options or {})
        """The table's `options`."""

    def slots(self, dim: int) -> dict[str, int]:
        """The state that each row keeps: how many floats under each name. They start at zero."""
        return {}

    @abstractmethod
    def update(self, weights: Floats, state: Mapping[str, Floats], gradients: Floats, lr: float) -> None:
        """Change `weights` and `state` in place. Each array has a row for each distinct key."""


class Ftrl(Rule):
    """FTRL-Proximal. `linear` is kept times the rate, so that a schedule does not rescale the weights."""

    def slots(self, dim: int) -> dict[str, int]:
        return {"linear": dim, "squares": dim}

    def update(self, weights: Floats, state: Mapping[str, Floats], gradients: Floats, lr: float) -> None:
        linear, squares = state["linear"], state["squares"]
        eps, l1, l2 = (self.options[key] or 0.0 for key in ("eps", "l1", "l2"))
        before = np.where(squares > 0, np.sqrt(squares) + eps, 0)  # So a row starts from its first values.
        squares += gradients * gradients
        after = np.sqrt(squares) + eps
        is_seen = squares > 0
        linear += np.where(is_seen, lr * gradients - (after - before) * weights, 0)
        np.divide(linear.clip(-lr * l1, lr * l1) - linear, after + lr * l2, out=weights, where=is_seen)


class Rules:
    """The user's rules that a server was started with. A message can choose among them, and loads no code."""

    def __init__(self, specs: Iterable[str] = ()) -> None:
        self._classes = {_short(spec): load_class(spec, Rule, "optimizer") for spec in specs}  # type: ignore[type-abstract]

    def own_rule(self, config: TableConfig) -> Rule | None:
        """Any that is computed in numpy, and not by the kernel."""
        if config.optimizer == "ftrl":
            return Ftrl(config.model_dump(include={"eps", "l1", "l2"}))
        if not config.has_own_rule:
            return None
        if (name := _short(config.optimizer)) not in self._classes:
            raise InputError(f"this server has no rule {name}; start it with --rule {name}")
        return self._classes[name](config.options)


def accessor_for(config: TableConfig, own_rule: Rule | None) -> Accessor:
    dim = config.dim
    built_in = {
        "adagrad": {"sum": dim},
        "rowwise_adagrad": {"sum": 1},
        "adam": {"exp_avg": dim, "exp_avg_sq": dim, "step": 1},
    }
    slots = own_rule.slots(dim) if own_rule else built_in.get(config.optimizer, {})
    if taken := slots.keys() & {"weights", *dict(HEAD)}:
        raise InputError(
            f"{config.optimizer} cannot name a slot {taken.pop()!r}, which every row has already"
        )
    return Accessor(rule=_short(config.optimizer), dim=dim, slots=slots, is_half=config.dtype == "float16")


def _short(spec: str) -> str:
    """Without its folder, which differs between machines."""
    return Path(spec).name
