"""Makes a record of token ids, as they lie in a file of them or in a column such as `input_ids`."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import orjson

from paceline.data.records import Bad
from paceline.data.rows import NumpyArray

IDS_COLUMN = "input_ids"
TARGET_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask", "label_mask")
BESIDE_IDS = ("attention_mask", "labels", *TARGET_MASKS)
NO_LABEL = -100
_WORDS = {"true": "1", "false": "0", "none": "nan", "null": "nan"}
_SPELT_IDS = re.compile(r"\s*\[\s*\d[\d\s,.]*\]\s*")


def holds_ids(cell: Any) -> bool:
    """As a list, or as a CSV file spells one."""
    if isinstance(cell, str):
        return bool(_SPELT_IDS.fullmatch(cell))
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], int)


def token_record(cell: Any, attention: Any = None, labels: Any = None, *masks: Any) -> dict[str, bytes] | Bad:
    """`ids` are uint32, less any padding. With labels or masks of targets, `targets` has a bool for each."""
    ids = _numbers(cell)
    is_whole = ids is not None and not (ids.dtype.kind == "f" and (ids % 1).any())
    if ids is None or not is_whole or ids.min(initial=0) < 0 or ids.max(initial=0) >= 1 << 31:
        return Bad("the record holds neither text nor a whole list of token ids")
    kept: Any = slice(None)
    targets = None
    for name, given in zip(BESIDE_IDS, (attention, labels, *masks), strict=False):
        if not isinstance(given, list) and not (isinstance(given, str) and "[" in given):
            continue  # A single label is the text's class.
        if (values := _numbers(given)) is None or len(values) != len(ids):
            return Bad(f"its {name} is not a list of as many numbers as its ids")
        if name == "labels":
            targets = (values != NO_LABEL) & ~np.isnan(values)
            if ((values != ids) & targets)[kept].any():
                return Bad(f"its labels are neither its ids nor {NO_LABEL}; they should not be shifted")
        elif name == "attention_mask":
            kept = values > 0
        elif np.isin(values, (0, 1)).all():
            targets = (values == 1) & (True if targets is None else targets)
        else:
            return Bad(f"its {name} holds other values than 0 and 1")
    record = {"ids": ids[kept].astype("<u4").tobytes()}
    return record if targets is None else record | {"targets": targets[kept].tobytes()}


def _numbers(cell: Any) -> NumpyArray | None:
    """A null is NaN. NumPy prints a list with no commas, and a long one with "..." for most of it."""
    with suppress(ValueError, TypeError, OverflowError):
        if isinstance(cell, str):
            try:
                cell = orjson.loads(cell)
            except ValueError:
                cell = [float(_WORDS.get(word, word)) for word in re.findall(r"[^\s,\[\]]+", cell.lower())]
        array = np.asarray(cell)
        if array.ndim == 1 and array.dtype.kind in "iubfO":
            return array if array.dtype.kind in "iu" else array.astype(np.float64)
    return None
