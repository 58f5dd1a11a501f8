"""Refuses a `positive` that matches no label of a split, which would make all of them 0."""

from collections import Counter
from functools import partial

from paceline.base.errors import InputError
from paceline.config.data import Split
from paceline.config.section import spell
from paceline.data.formats.base import File, Query
from paceline.data.order.shuffle import permutation
from paceline.data.records import Bad
from paceline.data.table.cells import spell_label
from paceline.data.units import read_cells

_ENOUGH_ROWS = 2_000_000
_ENOUGH_UNITS = 32


def check_has_positive(query: Query, files: list[File], split: Split) -> None:
    """It reads up to the first match, from all over the data, since that may be sorted by label."""
    spelt = partial(spell_label, decimal=query.config.decimal)
    positive, labels = set(map(spelt, query.config.positive or ())), Counter[object]()
    units = [(file, unit) for file in files for unit in range(file.units)]
    for count, index in enumerate(permutation(0, len(units)).tolist()):
        if count >= _ENOUGH_UNITS and labels.total() >= _ENOUGH_ROWS:
            break
        for cells in read_cells(query, *units[index]):
            found = Counter(cell for cell in cells.columns[0] if not isinstance(cell, Bad | list | dict))
            if not positive.isdisjoint(map(spelt, found)):
                return
            labels.update(found)
    if labels:
        held = ", ".join(f"{str(label).strip()!r:.40} ({count:,})" for label, count in labels.most_common(10))
        raise InputError(
            f"positive = {spell(query.config.positive)} matches no label of the {split} data, which holds: "
            f"{held}. List each spelling that means 1."
        )
