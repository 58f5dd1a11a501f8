"""Goes through a split's records in file order, to count or to show them."""

from collections.abc import Iterator

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.data.formats.base import File
from paceline.data.kinds import kind_of
from paceline.data.listing import files_of
from paceline.data.records import Bad, Block
from paceline.data.units import read_unit
from paceline.storage.urls import is_url

_QUICK_LOCAL = 1 << 30
_QUICK_REMOTE = 64 << 20


def read_in_order(config: DataConfig, listing: Json) -> Iterator[tuple[File, Block]]:
    kind, entries = kind_of(config), config.sources(listing["split"])
    for source in listing["sources"]:
        query = kind.query(entries[source["entry"]])
        for index, file in enumerate(files_of(source)):
            for unit in range(file.used_units):
                for block in read_unit(kind, query, listing["split"], file, index, unit):
                    yield file, block


def count_records(config: DataConfig, listing: Json) -> int:
    """The good records, counted by reading. For large data, the rows that its metadata tells of."""
    files = [file for source in listing["sources"] for file in files_of(source)]
    entries = config.sources(listing["split"])
    size = sum(file.size or 0 for file in files)
    quick = size <= (_QUICK_REMOTE if any(is_url(file.path) for file in files) else _QUICK_LOCAL)
    if quick or all(entry.max_samples for entry in entries):
        blocks = (block for _, block in read_in_order(config, listing))
        return sum(not isinstance(record, Bad) for block in blocks for record in block.records)
    filtered = any(
        entry.min_length or entry.held_out("validation") or entry.held_out("test") for entry in entries
    )
    if not filtered and all(file.records is not None for file in files):
        return sum(file.records or 0 for file in files)
    raise InputError(
        f"the number of records is unknown: counting would read all {size / 1e9:.1f} GB. "
        "Count the batches of an epoch, or set max_samples"
    )
