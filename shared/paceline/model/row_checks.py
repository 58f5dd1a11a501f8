"""What the built-in recipes need of their rows. It needs no torch, so a mistake shows before a job starts."""

from typing import Any

from paceline.base.errors import InputError
from paceline.config.data import DataConfig
from paceline.data.rows import Rows

_BYTES_END = 256


def check_labels(labels: Any) -> None:
    """An array or a tensor."""
    if len(wrong := labels[(labels < 0) | (labels > 1)]):
        raise InputError(
            f"the ctr recipe needs labels from 0 to 1, not {wrong[0]:g}. "
            "List those that mean 1 in data.positive."
        )


def check_rows_for(recipe: str | None, data: DataConfig, rows: Rows) -> None:
    if recipe == "ctr" and "labels" in rows.dense:
        check_labels(rows.dense["labels"])
    if (
        recipe == "lm"
        and not data.tokenizer
        and "ids" in rows.dense
        and (rows.dense["ids"] > _BYTES_END).any()
    ):
        raise InputError("the data holds token ids; set data.tokenizer to the one that made them")
