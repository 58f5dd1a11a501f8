"""Makes a record of token ids, as they lie in a file of them or in a column such as `input_ids`."""

from contextlib import suppress
from typing import Any

import numpy as np
import orjson

from paceline.data.records import Bad
from paceline.data.rows import Array

IDS_COLUMN = "input_ids"
BESIDE_IDS = ("attention_mask", "labels")
NO_LABEL = -100


def token_record(cell: Any, mask: Any = None, labels: Any = None) -> dict[str, bytes] | Bad:
    """`ids` are uint32, less any padding. With labels, `targets` has a bool for each."""
    ids, mask, labels = map(_numbers, (cell, mask, labels))
    if ids is None or ids.min(initial=0) < 0 or ids.max(initial=0) >= 1 << 31:
        return Bad("the record holds neither text nor a list of token ids")
    if any(each is not None and len(each) != len(ids) for each in (mask, labels)):
        return Bad("its attention_mask or labels are not as many as its ids")
    kept = slice(None) if mask is None else mask != 0
    record = {"ids": ids[kept].astype("<u4").tobytes()}
    if labels is None:
        return record
    targets = labels[kept] != NO_LABEL
    if (labels[kept] != ids[kept])[targets].any():
        return Bad(f"its labels are neither its ids nor {NO_LABEL}; they should not be shifted")
    return record | {"targets": targets.tobytes()}


def _numbers(cell: Any) -> Array | None:
    with suppress(ValueError):
        array = np.asarray(orjson.loads(cell) if isinstance(cell, str) else cell)
        if array.ndim == 1 and (array.dtype.kind in "iub" or not len(array)):
            return array
    return None
