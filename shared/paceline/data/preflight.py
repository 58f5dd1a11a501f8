"""A quick look at a job's data before anything starts, so that a mistake costs seconds."""

from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import get_args

from paceline.base.errors import InputError
from paceline.base.log_suppression import suppress_warnings
from paceline.base.slow_wait_warning import warning_if_slow
from paceline.base.values import Json
from paceline.config.data import DataConfig, Split
from paceline.data import record_counts
from paceline.data.formats.base import all_files
from paceline.data.kinds import kind_of
from paceline.data.listing.list_files import check_unchanged, is_mixed_by_tokens, list_files, source_name
from paceline.data.listing.reading_rules import check_rules
from paceline.data.order import batch_cutter
from paceline.data.order.cursor import counts_at
from paceline.data.order.lanes import Lanes
from paceline.data.pipeline import first_batch
from paceline.data.rows import Rows
from paceline.storage.hub import is_hub_dataset

_HUB_FILES = 4


def check_data(
    config: DataConfig,
    seed: int,
    listings: Mapping[Split, Json] | None = None,
    check_rows: Callable[[Rows], None] = lambda _: None,
    *,
    goes_on: bool = True,
) -> None:
    """Raise an InputError unless each split that the job reads gives a first batch.

    `listings` are those that a started run has pinned, and `goes_on` says that it has steps left.
    `check_rows` is shown the first rows of any other split.
    """
    for split in filter(config.has_split, get_args(Split)):
        if listing := (listings or {}).get(split):
            with warning_if_slow(f"the comparison of the {split} data with what the run started with"):
                check_unchanged(listing, config)
                if goes_on:
                    check_rules(config, listing)
            continue
        if config.is_endless and split == "train":
            list_files(config, split)
            continue
        names = ", ".join(source_name(source, split) for source in config.sources(split))
        with warning_if_slow(f"the first batch of the {split} data, from {names}"):
            check_rows(_first_rows(config, seed, split))


def _first_rows(config: DataConfig, seed: int, split: Split) -> Rows:
    listing = list_files(config, split, _HUB_FILES)
    if any(is_hub_dataset(file.path) for file in all_files(listing)):
        with suppress(InputError):  # So few files may be too few.
            return _first_rows_of(config, seed, listing)
        listing = list_files(config, split)
    return _first_rows_of(config, seed, listing)


def _first_rows_of(config: DataConfig, seed: int, listing: Json) -> Rows:
    # Reading in file order opens one file, where a shuffle would open, or download, many.
    config = config.model_copy(update={"shuffle": False})
    listing = listing if is_mixed_by_tokens(config, listing["split"]) else {**listing, "lanes": 1}
    # The run itself reports cuts and bad records.
    with suppress_warnings(batch_cutter.log.name), suppress_warnings(record_counts.log.name):
        cursor, rows = first_batch(config, seed, listing)
        if listing["split"] == "train" and len(rows) < config.batch_size:
            raise batch_cutter.shortage(config, "train", len(rows), counts_at(cursor))
        if config.kind == "table":  # One batch of a sorted file would show only one label.
            with closing(Lanes(config, seed, listing)) as lanes:
                rows, _ = kind_of(config).encoder().encode(lanes.read(0, 0, {})[0])
    return rows
