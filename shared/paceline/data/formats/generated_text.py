"""The `dummy` preset: generated sentences, the same on every machine."""

from collections.abc import Iterator

import numpy as np

from paceline.config.data import Split
from paceline.data.formats.base import File, Format, Query
from paceline.data.order.shuffle import derive_seed, scramble
from paceline.data.records import Cells

_PER_UNIT = 500
_WORDS = [
    ["The", "One", "Every", "That", "Another"],
    ["quick", "patient", "curious", "tired", "careful", "young", "quiet"],
    ["rider", "baker", "sailor", "teacher", "fox", "engineer", "gardener", "pilot"],
    ["follows", "paints", "repairs", "finds", "watches", "measures", "carries"],
    ["a narrow", "the old", "a bright", "the distant", "a wooden"],
    ["road", "bridge", "wheel", "lantern", "boat", "map", "tower"],
    ["at dawn.", "in the rain.", "with great care.", "before supper.", "once again.", "by the river."],
]


def generated_file(split: Split) -> File:
    units = 32 if split == "train" else 2
    return File(f"dummy/{split}", None, "sentences", counts="item", units=units, records=units * _PER_UNIT)


class GeneratedText(Format):
    def read(self, file: File, query: Query, unit: int, start: int) -> Iterator[Cells]:
        places = unit * _PER_UNIT + 1 + np.arange(_PER_UNIT)
        columns = [
            [words[draw % len(words)] for draw in scramble(derive_seed(file.path, slot), places).tolist()]
            for slot, words in enumerate(_WORDS)
        ]
        yield Cells(places, [list(map(" ".join, zip(*columns, strict=True)))])
