"""The listing: a split's files, their units and the number of lanes. A run pins it at first launch.

    {"version": 1, "split": "train", "lanes": 4, "pin": {...} or null, "cache_dir": null,
     "sources": [{"entry": 0, "name": "...", "weight": 1.0, "files": [the fields of a File, ...]}]}

`entry` is an index into `config.sources(split)`. Everything here follows from the data and the settings.
Endless data has no sources, and instead the position of its `start`.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import cast, get_args

from paceline.base.digest import digest
from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.data import DataConfig, SourceConfig, Split
from paceline.data.base_kind import Kind
from paceline.data.formats.base import RULES, File, Query, all_files, files_of
from paceline.data.image.image_set import image_set_change
from paceline.data.kinds import kind_of
from paceline.data.listing.change_detection import hidden_change
from paceline.data.listing.file_scan import for_each_file
from paceline.data.listing.fingerprints import fingerprint_matches
from paceline.data.listing.unused_settings import check_settings_used
from paceline.data.order.cursor import check_version
from paceline.data.records import Bad
from paceline.data.stream.lane import open_endless
from paceline.data.unit_reader import SourceUnits, read_unit
from paceline.storage.files import size_of
from paceline.storage.hub import is_hub_dataset

VERSION = 1
LANE_WIDTH = 16
"""How many units a lane has open."""

_MOST_LANES = 8
_MOST_STREAMING_LANES = 4  # Resuming rereads the start of every open file that cannot be entered midway.


def check_split(name: str) -> Split:
    if name not in get_args(Split):
        raise InputError(f'split should be "train", "validation" or "test", not {name!r}')
    return cast(Split, name)


def list_files(config: DataConfig, split: Split, most_hub_files: int | None = None) -> Json:
    kind = kind_of(config)
    if config.is_endless and split == "train":
        with closing(open_endless(config)) as source:
            endless = {"sources": [], "start": source.start()}
        return {
            "version": VERSION,
            "split": split,
            "lanes": 1,
            "pin": kind.pin(),
            "cache_dir": config.cache_dir,
        } | endless
    entries = config.sources(split)
    if not entries:
        raise InputError(f"no entry of the mix has {split} data; set `{split}` to files or to a fraction")
    queries = (replace(kind.query(entry), most_hub_files=most_hub_files) for entry in entries)
    found = [list(_list_source(kind, query, split)) for query in queries]
    if split == "train":
        check_settings_used(config, found)
    names = [entry.name or source_name(entry, split) for entry in entries]
    sources = [
        {
            "entry": index,
            "name": name if names.count(name) == 1 else f"{name} ({index})",
            "weight": entry.weight,
            "files": [file.to_json() for file in files],
        }
        for index, (entry, name, files) in enumerate(zip(entries, names, found, strict=True))
    ]
    return {
        "version": VERSION,
        "split": split,
        "lanes": len(found) if is_mixed_by_tokens(config, split) else _count_lanes(config, kind, found),
        "pin": kind.pin(),
        "cache_dir": config.cache_dir,
        "sources": sources,
    }


def is_mixed_by_tokens(config: DataConfig, split: str) -> bool:
    return config.mix_by == "tokens" and split == "train"


def open_sources(config: DataConfig, listing: Json) -> list[SourceUnits]:
    check_version("the list of files", listing.get("version"), VERSION)
    kind, split = kind_of(config), listing["split"]
    queries = list(map(kind.query, config.sources(split)))
    return [SourceUnits(kind, queries[each["entry"]], split, files_of(each)) for each in listing["sources"]]


def class_labels(listing: Json) -> dict[str, int]:
    """Of pictures, by the class's name."""
    layouts = [file.layout for file in all_files(listing)]
    named = {name: label for layout in layouts for label, name in enumerate(layout.get("classes") or ())}
    groups = [group for layout in layouts for group in layout.get("shelves", ())]
    return named | {group["class"]: group["label"] for group in groups if group["class"] is not None}


def listing_digest(listing: Json) -> str:
    """Equal for listings that give the same records in the same order, wherever their files lie."""
    files = [
        [[file[key] for key in ("size", "mark", "units", "last_place")] for file in source["files"]]
        for source in listing["sources"]
    ]
    pin = listing["pin"] and listing["pin"]["digest"]
    return digest(listing["lanes"], pin, files)


def check_unchanged(listing: Json, config: DataConfig) -> None:
    """Raise an InputError that names the listed files that changed or vanished."""
    check_version("the list of files", listing.get("version"), VERSION)
    listed = [file for file in all_files(listing) if file.fingerprint]
    found = for_each_file(lambda file: _change(file, config), listed)
    changes = [change for change in found if change]
    if pin := listing["pin"]:
        from paceline.data.text.vocabulary import fits_pin, load_vocabulary

        if not fits_pin(load_vocabulary(config.tokenizer).digest, pin["digest"]):
            changes.append(f"the tokenizer {config.tokenizer} changed")
    if changes:
        shown = changes[:10] + ([f"and {len(changes) - 10} more"] if len(changes) > 10 else [])
        lines = "".join(f"\n  {change}" for change in shown)
        raise InputError(
            f"the data is not what this run started with:{lines}\n"
            "Put it back, name the place that it has moved to, or start a new run."
        )


def _change(file: File, config: DataConfig) -> str | None:
    cache_dir = config.cache_dir
    if is_hub_dataset(file.path):  # Its name holds its commit.
        return None
    try:
        if file.counts == "picture":
            if change := image_set_change(file, cache_dir):
                return change
        elif (size := size_of(file.path, cache_dir)) != file.size:
            return f"{file.path} had {file.size} bytes and now has {size}"
        elif not fingerprint_matches(file.fingerprint, file.path, size, cache_dir):
            return f"{file.path} has other contents"
        return hidden_change(file, cache_dir, trust_samples=config.trust_samples)
    except InputError as error:
        return str(error)


def source_name(source: SourceConfig, split: Split) -> str:
    named = next(iter(source.locations(split)), source.preset or source.dataset or "data")
    return "/".join(named.split("/")[-2:])


def _list_source(kind: Kind, query: Query, split: Split) -> Iterator[File]:
    """With `max_samples`, this reads up to the last record that it allows, and ends the listing there."""
    left = query.source.max_samples or 0
    for index, file in enumerate(replace(file, rules=RULES) for file in kind.scan(query, split)):
        for unit in range(file.units if left else 0):
            for block in read_unit(kind, replace(query, download=False), split, file, index, unit):
                good = [at for at, record in enumerate(block.records) if not isinstance(record, Bad)]
                if len(good) >= left:
                    last = int(block.places[good[left - 1]])
                    yield replace(file, records=None, last_place=last, last_unit=unit)
                    return
                left -= len(good)
        yield file


def _count_lanes(config: DataConfig, kind: Kind, sources: list[list[File]]) -> int:
    """As many as leaves each a full width of units, a chunk's worth of bytes and some of every source."""
    if config.shuffle is not True:
        return 1
    files = [file for source in sources for file in source]
    units = [sum(file.used_units for file in source) for source in sources]
    size = sum((file.size or 0) * file.used_units // max(file.units, 1) for file in files)
    streams = sum(file.counts not in ("byte", "row", "token") for file in files)
    most = _MOST_STREAMING_LANES if streams > LANE_WIDTH * _MOST_STREAMING_LANES else _MOST_LANES
    lanes = min(sum(units) // LANE_WIDTH, min(units), size // kind.chunk_bytes, most)
    return 1 << (max(lanes, 1).bit_length() - 1)  # A power of two shares out evenly most often.
