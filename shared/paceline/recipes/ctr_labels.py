"""The labels that the `ctr` recipe can learn. It needs no torch, so a mistake shows before a job starts."""

from typing import Any

from paceline.data.rows import Rows
from paceline.errors import InputError


def check_labels(labels: Any) -> None:
    """An array or a tensor."""
    if len(wrong := labels[(labels < 0) | (labels > 1)]):
        raise InputError(
            f"the ctr recipe needs labels from 0 to 1, not {wrong[0]:g}. "
            "List those that mean 1 in data.positive."
        )


def check_rows_for(recipe: str | None, rows: Rows) -> None:
    if recipe == "ctr" and "labels" in rows.dense:
        check_labels(rows.dense["labels"])
