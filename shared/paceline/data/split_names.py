"""Tells by their names which files and folders belong to which split. The words are those of `datasets`."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection

from paceline.config.data import Split

_WORDS: dict[Split, str] = {
    "test": "test|testing|eval|evaluation",
    "validation": "validation|valid|val|dev",
    "train": "train|training",
}
_MENTIONS = {
    split: re.compile(rf"(?<![^-._ 0-9/=])({words})(?![^-._ 0-9/])", re.IGNORECASE)
    for split, words in _WORDS.items()
}
_ONLY = {
    split: re.compile(rf"(split=)?({words})([-._ ]?(set|data|split|of|\d+))*(\.\w+){{0,2}}", re.IGNORECASE)
    for split, words in _WORDS.items()
}
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]+")


def divide_repository(paths: Collection[str]) -> dict[str, list[str]]:
    """As `datasets` does: by shards' names, else by folders, else by files' names, else all for training.

    Unlike there, a file that is named for two splits is only held out, and one folder that is named for
    training does not hide the splits within it.
    """
    if shards := _group(paths, lambda path: (shard := _SHARD.fullmatch(path)) and shard[1]):
        return shards
    by_folder = _group(paths, lambda path: mentioned_split(path.rpartition("/")[0]))
    by_name = _group(paths, lambda path: mentioned_split(path.rpartition("/")[2]))
    if by_folder.keys() == {"train"} and by_name.keys() > {"train"}:
        return by_name
    return by_folder or by_name or {"train": list(paths)}


def plain_splits(paths: Collection[str]) -> dict[str, Split]:
    """The split of those paths that leave no doubt. "blood test.txt" among other documents is not one.

    That takes a name that says nothing else, a twin that is named for training, or a split in every name.
    """
    found = {path: split for path in paths if (split := _first_plain_split(path))}
    mentioned = {path: split for path in paths if (split := mentioned_split(path))}
    twins = defaultdict(set)
    for path, split in mentioned.items():
        twins[_pattern(path, split)].add(split)
    are_all_named = len(mentioned) == len(paths) and "train" in mentioned.values()
    for path, split in mentioned.items():
        if are_all_named or twins[_pattern(path, split)] > {"train"}:
            found.setdefault(path, split)
    return found


def mentioned_split(name: str) -> Split | None:
    """A held-out split wins over training."""
    return next((split for split, words in _MENTIONS.items() if words.search(name)), None)


def _first_plain_split(path: str) -> Split | None:
    return next((split for part in path.split("/") for split in _ONLY if _ONLY[split].fullmatch(part)), None)


def _pattern(path: str, split: Split) -> str:
    """What the path has in common with its twins, up to the folder or file that names the split."""
    before, _, after = _MENTIONS[split].split(path, maxsplit=1)
    return re.sub(r"\d+", "", f"{before}*{after.partition('/')[0]}")


def _group(paths: Collection[str], split_of: Callable[[str], str | None]) -> dict[str, list[str]]:
    splits = defaultdict(list)
    for path in paths:
        if split := split_of(path):
            splits[split].append(path)
    return dict(splits)
