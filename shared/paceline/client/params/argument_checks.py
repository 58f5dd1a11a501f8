"""A caller's plain arguments, checked. Every mistake is an InputError."""

import json
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import ValidationError

from paceline.base.errors import InputError, suggest
from paceline.base.values import FrozenModel
from paceline.config.lr_schedule import TableSchedule
from paceline.config.standalone import DenseConfig
from paceline.config.table import TableConfig
from paceline.storage.urls import anchor
from paceline.wire.messages.table_calls import TableDefinition

P = TypeVar("P", bound=FrozenModel)


def number(what: str, value: Any) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
        raise InputError(f"{what} should be a finite number that is not negative, not {value!r}")
    return float(value)


def count(what: str, value: Any) -> int:
    if not (isinstance(value, numbers.Integral) and 0 <= int(value) < 2**62):
        raise InputError(f"{what} should be a whole number that is not negative, not {value!r}")
    return int(value)


def choice(what: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise InputError(f"unknown {what} {value!r}. {suggest(str(value), choices)}")
    return value


def absolute(path: str | os.PathLike[str]) -> str:
    return anchor(os.fspath(path), Path())


def message(of: type[P], /, **fields: Any) -> P:
    try:
        return of(**fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{first['loc'][0]}: {first['msg'].removeprefix('Value error, ')}") from None


def sparse_definition(
    name: str, settings: dict[str, Any], schedule: Mapping[str, Any] | None
) -> TableDefinition:
    """A user's rule goes by its file's name alone, since the folder differs between machines."""
    config = TableConfig.parse(settings)
    config = config.model_copy(
        update={"optimizer": Path(config.optimizer).name, "options": _plain(config.options)}
    )
    return message(TableDefinition, name=name, sparse=config, schedule=_schedule(schedule))


def dense_definition(
    name: str, size: int, optimizer: str, arguments: dict[str, Any], schedule: Mapping[str, Any] | None
) -> TableDefinition:
    config = DenseConfig.parse({"size": size, "optimizer": optimizer, "arguments": _plain(arguments)})
    return message(TableDefinition, name=name, dense=config, schedule=_schedule(schedule))


def _schedule(settings: Mapping[str, Any] | None) -> TableSchedule | None:
    if not isinstance(settings, Mapping | None):
        raise InputError(
            f'a schedule is a dict, such as {{"name": "exponential", "gamma": 0.99}}, not {settings!r}'
        )
    return None if settings is None else TableSchedule.parse(settings)


def _plain(value: Any) -> Any:
    """As it will read in a manifest."""
    try:
        return json.loads(json.dumps(value, allow_nan=False, default=_plain_number))
    except (TypeError, ValueError) as error:
        raise InputError(f"an optimizer's arguments must be fit for JSON: {error}") from None


def _plain_number(value: Any) -> Any:
    if isinstance(value, np.integer | np.float32 | np.float16 | np.bool_):
        return value.item()
    raise TypeError(f"{type(value).__name__} is not")
