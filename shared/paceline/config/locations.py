"""The settings that say where something lies, and where they lead once their run has been moved."""

import copy
import glob
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from paceline.base.values import Json
from paceline.config.data_source import LOCATION_KEYS
from paceline.storage.urls import WITHIN

PINNED_CODE = "pinned/code"
PINNED_TOKENIZER = "pinned/tokenizer"
"""Where a run folder keeps its copies."""

_CODE_KEYS = ("recipe", "optimizer", "name", "schedule", "transform")
_CLASS = re.compile(r"(?<=\.py):\w+$")


def locations_in(values: Json) -> dict[str, str]:
    """By keys such as "data.path", or "data.mix.0.path.1" for one of a list."""
    return {key: holder[place] for key, holder, place in _slots(values)}


def with_locations(values: Json, change: Callable[[str, str], str]) -> Json:
    """`change` is given each key and location."""
    values = copy.deepcopy(values)
    for key, holder, place in _slots(values):
        holder[place] = change(key, holder[place])
    return values


def as_seen_from(values: Json, run: str) -> Json:
    """A run's own job.toml, for the folder that it lies in now.

    What has moved along with the run is found there, and what has not, where it was. Code or a tokenizer
    that is in neither place is the run's own copy.
    """
    before = str(values.get("out"))
    if run.startswith("/") and Path(before).exists() and Path(before).samefile(run):
        run = before

    def find(key: str, location: str) -> str:
        if not (location.startswith("/") and run.startswith("/")):
            return location
        moved = [os.path.normpath(Path(run, os.path.relpath(location, before)))] if before[0] == "/" else []
        kept = [f"{run}/{name}"] if (name := copy_of(key, location, values.get("module"))) else []
        return next(filter(_is_there, [*moved, location, *kept]), location)

    return with_locations(values, find) | {"out": run}


def file_of(location: str) -> str:
    """Without the class in "my_file.py:MyClass"."""
    return _CLASS.sub("", location)


def import_folder(script: str, module: object) -> Path:
    """From which a script imports its own modules. That lies above its package, if it is run as a module."""
    return Path(script).parents[str(module).count(".")]


def copy_of(key: str, location: str, module: object = None) -> str | None:
    """The same setting for a run's own copy, from its folder on. `module` is a script's, if it has one."""
    if key == "data.tokenizer":
        return PINNED_TOKENIZER + ("/tokenizer.json" if location.endswith(".json") else "")
    if key == "script":
        return f"{PINNED_CODE}/{Path(location).relative_to(import_folder(location, module))}"
    is_code = key.rpartition(".")[2] in _CODE_KEYS and _CLASS.search(location)
    return f"{PINNED_CODE}/{Path(location).name}" if is_code else None


def _is_there(location: str) -> bool:
    path = Path(re.sub(r"\{\d+\.\.\d+\}", "*", file_of(location).partition(WITHIN)[0]))
    root = next(each for each in (path, *path.parents) if os.path.exists(each))  # noqa: PTH110
    return root == path or any(glob.iglob(str(path.relative_to(root)), root_dir=root, recursive=True))  # noqa: PTH207


def _slots(values: Json) -> Iterator[tuple[str, Any, str | int]]:
    """Each location's key, and the table or list that holds it. The values may be anything yet."""
    data, tables = _table(values.get("data")), _table(values.get("tables"))
    mix = data["mix"] if isinstance(data.get("mix"), list) else []
    sections = [
        ("", values, ("script", "working_folder")),
        ("data", data, (*LOCATION_KEYS, "tokenizer", "cache_dir", "transform")),
        *((f"data.mix.{index}", entry, LOCATION_KEYS) for index, entry in enumerate(mix)),
        ("model", values.get("model"), ("recipe", "pretrained")),
        *((f"tables.{name}", table, ("optimizer", "init_from")) for name, table in tables.items()),
        ("optimizer", values.get("optimizer"), ("name", "schedule")),
        ("train", values.get("train"), ("init_from",)),
        ("launch", values.get("launch"), ("files",)),
    ]
    for prefix, section, names in sections:
        for name in names:
            if isinstance(value := _table(section).get(name), str):
                yield f"{prefix}.{name}".lstrip("."), section, name
            elif isinstance(value, list):
                places = (index for index, each in enumerate(value) if isinstance(each, str))
                yield from ((f"{prefix}.{name}.{index}", value, index) for index in places)


def _table(value: object) -> Json:
    return value if isinstance(value, dict) else {}
