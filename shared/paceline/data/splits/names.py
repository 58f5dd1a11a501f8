"""Tells by their names which files and folders belong to which split.

A hub repository is divided by the rules of `datasets`. For a user's own folder there are more spellings.
"""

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
_MORE_WORDS: dict[Split, str] = {**_WORDS, "test": _WORDS["test"] + "|hold[-_]?out|held[-_]?out"}
_ONLY = {
    split: re.compile(rf"(split=)?({words})([-._ (]*(set|data|split|of|images|\d++)\)?)*(\.\w+){{0,2}}")
    for split, words in _MORE_WORDS.items()
}
_COMMON_WORDS = {"test": "|tests", "validation": "|validate", "train": ""}
"""These name a split only beside a name for training."""
_HINTS: dict[Split, re.Pattern[str]] = {
    split: re.compile(rf"(?<![a-z])(?:{words}{_COMMON_WORDS[split]})(?:set|data|images|[ab])?(?![a-z])")
    for split, words in _MORE_WORDS.items()
}
_BETWEEN_DOTS = re.compile(r"\.(test|val|valid|validation)[ab]?(\.|$)")
_CAMEL_CASE = re.compile("(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]+")


def divide_repository(paths: Collection[str]) -> dict[str, list[str]]:
    """As `datasets` does: by shards' names, else by folders, else by files' names, else all for training.

    Unlike there, a file that is named for two splits is only held out, and one folder that is named for
    training does not hide the splits within it.
    """
    if shards := _group(paths, lambda path: (shard := _SHARD.fullmatch(path)) and shard[1]):
        return shards
    by_folder = _group(paths, lambda path: _mentioned_split(path.rpartition("/")[0]))
    by_name = _group(paths, lambda path: _mentioned_split(path.rpartition("/")[2]))
    if by_folder.keys() == {"train"} and by_name.keys() > {"train"}:
        return by_name
    return by_folder or by_name or {"train": list(paths)}


def plain_splits(paths: Collection[str]) -> dict[str, Split]:
    """The split of those paths that leave no doubt. "blood test.txt" among other documents is not one.

    That takes a name that says nothing else, a twin that is named for training, or a split in every name.
    """
    hinted = {path: split for path in paths if (split := hinted_split(path))}
    twins = defaultdict(set)
    for path, split in hinted.items():
        twins[_pattern(path, split)].add(split)
    are_all_named = len(hinted) == len(paths) and "train" in hinted.values()
    found = {path: split for path in hinted if (split := _plain_split(path))}
    twinned = {path: split for path, split in hinted.items() if twins[_pattern(path, split)] > {"train"}}
    return (hinted if are_all_named else twinned) | found


def hinted_split(path: str) -> Split | None:
    """The split that any word of the path stands for. A held-out one wins over training."""
    spelt = _in_words(path)
    return next((split for split, words in _HINTS.items() if words.search(spelt)), None)


def is_named_as_held_out(name: str) -> bool:
    """train_val.csv is not."""
    return hinted_split(name) is not None and not _HINTS["train"].search(_in_words(name))


def is_split_name(value: str) -> bool:
    """Whether it says nothing else, as "val" and "PublicTest" do, and "dev_forums" does not."""
    return _plain_split(re.sub("^(public|private)[-_ ]?", "", value.strip().lower())) is not None


def _mentioned_split(name: str) -> Split | None:
    return next((split for split, words in _MENTIONS.items() if words.search(name)), None)


def _in_words(path: str) -> str:
    return _CAMEL_CASE.sub("_", path).lower().replace("::/", "/")


def _plain_split(path: str) -> Split | None:
    """A held-out one wins over training, as in train/test.jsonl."""
    parts = _in_words(path).split("/")
    named = [split for part in parts for split in _ONLY if _ONLY[split].fullmatch(part)]
    if dotted := _BETWEEN_DOTS.search(parts[-1]):
        named.append("test" if dotted[1] == "test" else "validation")
    return min(named, key=lambda split: split == "train", default=None)


def _pattern(path: str, split: Split) -> str:
    """What the path has in common with its twins, up to the folder or file that names the split."""
    before, after = _HINTS[split].split(_in_words(path), maxsplit=1)
    return re.sub(r"\d+", "", f"{before}*{after.partition('/')[0]}")


def _group(paths: Collection[str], split_of: Callable[[str], str | None]) -> dict[str, list[str]]:
    splits = defaultdict(list)
    for path in paths:
        if split := split_of(path):
            splits[split].append(path)
    return dict(splits)
