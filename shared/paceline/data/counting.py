"""Goes through a split's records in file order, to count or to show them."""

from collections.abc import Iterator

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.config.data_source import HELD_OUT
from paceline.data.formats.base import File, all_files
from paceline.data.listing.list_files import open_sources
from paceline.data.records import Bad, Block
from paceline.storage.urls import is_url

_QUICK_LOCAL = 1 << 30
_QUICK_REMOTE = 64 << 20


def read_in_order(config: DataConfig, listing: Json) -> Iterator[tuple[File, Block]]:
    return ((file, block) for source in open_sources(config, listing) for _, file, block in source.read_all())


def count_records(config: DataConfig, listing: Json) -> int:
    """The good records, counted by reading. For large data, the rows that its metadata tells of."""
    files, entries = all_files(listing), config.sources(listing["split"])
    size = sum(file.size or 0 for file in files)
    quick = size <= (_QUICK_REMOTE if any(is_url(file.path) for file in files) else _QUICK_LOCAL)
    if quick or all(entry.max_samples for entry in entries):
        blocks = (block for _, block in read_in_order(config, listing))
        return sum(not isinstance(record, Bad) for block in blocks for record in block.records)
    filtered = any(each.min_length or any(map(each.held_out, HELD_OUT)) for each in entries)
    if not filtered and all(file.records is not None for file in files):
        return sum(file.records or 0 for file in files)
    raise InputError(
        f"the number of records is unknown: counting would read all {size / 1e9:.1f} GB. "
        "Count the batches of an epoch, or set max_samples"
    )
