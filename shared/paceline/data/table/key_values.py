"""The values that a table's keys were made of, as found in the training data."""

from collections.abc import Iterator
from contextlib import closing
from itertools import chain

from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.data.order.lanes import open_lanes
from paceline.data.table.keys import keys_of, spell


def key_values(config: DataConfig, listing: Json) -> dict[int, tuple[str, str]]:
    """By key, its column and its value."""
    found: dict[int, tuple[str, str]] = {}
    with closing(open_lanes(config, 0, listing)) as lanes:
        for chunk, _ in lanes.first_epoch():
            for column, values in _distinct(config, chunk.records):
                spelt = ((str(column), spell(each).decode(errors="replace")) for each in values)
                found.update(zip(keys_of(column, values).tolist(), spelt, strict=True))
    return found


def _distinct(config: DataConfig, records: list[list[object]]) -> Iterator[tuple[str | int, set[object]]]:
    columns = list(zip(*records, strict=True))[len(config.target_columns) + len(config.numeric) :]
    for name, cells in zip([*config.single_valued, *config.multi_valued], columns, strict=False):
        yield (
            config.key_column(name),
            set(chain.from_iterable(cells) if name in config.multi_valued else cells),
        )
