"""Which files of a hub repository make up a subset's split: by its card, or else by their names."""

import re
from collections import Counter
from typing import Any

from paceline.base.errors import InputError, suggest
from paceline.config.data import SourceConfig, Split
from paceline.config.data_presets import PRESETS
from paceline.data.formats.detect import format_by_name
from paceline.data.splits.names import divide_repository
from paceline.storage.files import Sizes, natural_order
from paceline.storage.hub import Repository

_METADATA = re.compile(
    r"(^|/)(\.|__[^/]*/|(readme\.md|licen[cs]e(\.md|\.txt)?|(dataset_infos?|dataset_dict|config|state)\.json)$)",
    re.I,
)


def hub_files(source: SourceConfig, split: Split) -> Sizes:
    if split == "train" or source.held_out(split):
        name = "train" if source.splits_by_name else source.split or "train"
    else:
        name = getattr(source, f"{split}_split") or split
    preset = PRESETS[source.preset] if source.preset else None
    repository = Repository.find((preset.repository if preset else source.dataset) or "", source.revision)
    if preset and not source.subset:
        files = repository.files(_choose(dict(preset.files), name, "split", repository))
    elif configs := repository.card.get("configs"):
        files = _by_card(repository, configs, source.subset, name)
    else:
        files = _by_names(repository, _data_files(repository, source.subset or ""), name)
    if not files:
        raise InputError(
            f"the dataset {repository.name} has no data files for {source.subset or name!r}. Check `subset`; "
            "a dataset that needs a script cannot be read, so look for a Parquet copy"
        )
    return {repository.location(path): files[path] for path in sorted(files, key=natural_order)}


def _choose(choices: dict[str, Any], name: str, what: str, repository: Repository) -> Any:
    if name not in choices:
        hint = suggest(name, choices) if len(choices) > 20 else f"Choose from: {', '.join(choices)}."
        raise InputError(f"the dataset {repository.name} has no {what} {name!r}. {hint}")
    return choices[name]


def _by_card(repository: Repository, configs: list[Any], subset: str | None, split: str) -> dict[str, int]:
    subsets = {str(config.get("config_name", "default")): config for config in configs}
    if subset is None:
        defaults = [name for name, config in subsets.items() if config.get("default") or name == "default"]
        if not defaults and len(subsets) > 1:
            raise InputError(
                f"the dataset {repository.name} needs a subset. Set one of: {', '.join(subsets)}."
            )
        subset = (defaults or list(subsets))[0]
    config = _choose(subsets, subset, "subset", repository)
    folder = config.get("data_dir", "").strip("/")
    if not (listed := config.get("data_files")):
        return _by_names(repository, _data_files(repository, folder), split)
    if isinstance(listed, list) and isinstance(listed[0], dict):
        listed = {entry["split"]: entry["path"] for entry in listed}
    patterns = _choose(listed if isinstance(listed, dict) else {"train": listed}, split, "split", repository)
    return {
        path: size
        for pattern in ([patterns] if isinstance(patterns, str) else patterns)
        for path, size in _data_files(repository, f"{folder}/{pattern}".strip("/")).items()
    }


def _data_files(repository: Repository, pattern: str) -> dict[str, int]:
    files = repository.files(pattern)
    return {path: size for path, size in files.items() if format_by_name(path) and not _METADATA.search(path)}


def _by_names(repository: Repository, files: dict[str, int], split: str) -> dict[str, int]:
    if not files:
        return {}
    splits = divide_repository(files)
    if split not in splits:  # A user's own word, such as "dev" or "train_sft", may still name files.
        named = re.compile(rf"(^|[-._ /0-9]){re.escape(split)}[-._ /0-9]").search
        splits |= {split: paths} if split != "train" and (paths := list(filter(named, files))) else {}
    paths = _choose(splits, split, "split", repository)
    # A split has one format, its commonest, so a copy in another one is not read twice.
    formats = Counter(format_by_name(path) for path in paths)
    usual = max(formats, key=lambda name: (formats[name], name != "text", name == "parquet"))
    return {path: files[path] for path in paths if format_by_name(path) == usual}
