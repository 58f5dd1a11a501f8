"""A Loader's saved state: the cursor, and enough about the data to refuse it where it means nothing."""

import copy

from paceline.base.digest import digest
from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.data.formats.base import all_files
from paceline.data.listing.change_detection import CANNOT_COMPARE, stamps_in, with_contents
from paceline.data.listing.list_files import listing_digest
from paceline.data.listing.reading_rules import rules_of, under_first_rules
from paceline.data.order.cursor import check_cursor
from paceline.wire.cursor import Cursor

VERSION = 1

_KEYS = {"settings", "files", "cursor"}
_FREE_TO_CHANGE = ("batch_size", "drop_last")  # The cursor counts rows, not batches.


def pack_state(config: DataConfig, seed: int, listing: Json, cursor: Cursor) -> Json:
    return {
        "version": VERSION,
        "settings": _settings(config, seed, listing),
        "files": listing_digest(listing),
        "rules": rules_of(listing),
        "cursor": copy.deepcopy(cursor),
    }


def unpack_state(state: Json, config: DataConfig, seed: int, listing: Json) -> tuple[Json, Cursor]:
    """The listing under the rules that `state` was saved under, and its cursor. Refuses other data."""
    if not isinstance(state, dict) or state.get("version") != VERSION or not state.keys() >= _KEYS:
        raise InputError(f"this is not a state that Loader.state_dict() wrote, in version {VERSION}")
    if state.get("rules", 1) < rules_of(listing):
        listing = under_first_rules(listing)
    then, now = state["settings"], _settings(config, seed, listing)
    changed = sorted(key for key in then.keys() | now.keys() if then.get(key) != now.get(key))
    if changed:
        changes = "; ".join(f"{key} was {then.get(key)!r} and is {now.get(key)!r}" for key in changed)
        raise InputError(f"the state was saved under other settings: {changes}")
    if state["files"] != listing_digest(listing):
        earlier = "" if "rules" in state else ", or an earlier Paceline misread them (see the changelog)"
        raise InputError(f"the state was saved for other data: files or the tokenizer have changed{earlier}")
    check_cursor(state["cursor"], listing["lanes"])
    return listing, copy.deepcopy(state["cursor"])


def describe_contents(listing: Json) -> Json:
    """The part of a state that shows a change which the files' fingerprints miss."""
    files = all_files(with_contents(listing))
    digests = [file.digest for file in files if file.stamp]
    contents = digest(digests) if all(digests) else None
    return {"stamps": digest([file.stamp for file in files]), "contents": contents} if digests else {}


def check_contents(state: Json, config: DataConfig, listing: Json) -> None:
    if "stamps" not in state or state["stamps"] == digest(stamps_in(listing)):
        return
    if not state.get("contents"):
        if not config.trust_samples:
            raise InputError(f"the state was saved for data that {CANNOT_COMPARE}")
    elif describe_contents(listing).get("contents") != state["contents"]:
        raise InputError("the state was saved for other data: files have changed since")


def _settings(config: DataConfig, seed: int, listing: Json) -> Json:
    settings = {"seed": seed, "reading": listing["split"], **config.portable_settings()}
    return {key: value for key, value in settings.items() if key not in _FREE_TO_CHANGE}
