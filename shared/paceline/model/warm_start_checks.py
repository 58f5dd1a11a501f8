"""Whether a run's data means to a model what it meant in the run that `train.init_from` names.

Weights of the right shapes are no use if a column, a token or a class has taken another's place.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import orjson

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.checkpoint.run_folder import Pins, RunFolder
from paceline.config.data import DataConfig, Split
from paceline.config.job import Job
from paceline.config.locations import PINNED_TOKENIZER
from paceline.config.section import spell
from paceline.data.listing.list_files import class_labels

Differences = dict[str, tuple[object, object]]


def check_same_meaning(
    location: str, job: Job, listings: Mapping[Split, Json], tokenizer: bytes | None
) -> None:
    """`tokenizer` is this job's tokenizer.json."""
    if not (found := _run_around(location)):
        return
    earlier, pins, before = found
    theirs, ours = pins.listings["train"], listings["train"]
    pairs = _columns(before.data, job.data) | ({} if job.model.recipe == "gan" else _classes(theirs, ours))
    differences = [f"    {name}: {spell(old)} there, {spell(new)} here" for name, (old, new) in pairs.items()]
    if theirs["pin"] and ours["pin"] and not ours["pin"]["digest"].startswith(theirs["pin"]["digest"]):
        kept = earlier.files.read(f"{PINNED_TOKENIZER}/tokenizer.json")
        if not (kept and tokenizer and _ids(kept).items() <= _ids(tokenizer).items()):
            differences.append(f"    data.tokenizer: {job.data.tokenizer or 'bytes'} has other ids")
    if differences:
        heading = f"train.init_from: {location} has learnt from data in another arrangement:"
        raise InputError("\n".join([heading, *differences[:8], "Give this job the same one."]))


def has_new_columns(location: str, job: Job) -> bool:
    def count(data: DataConfig) -> int:
        return len(data.numeric) + len(data.single_valued) + len(data.multi_valued)

    return bool((found := _run_around(location)) and count(found[2].data) < count(job.data))


def _run_around(location: str) -> tuple[RunFolder, Pins, Job] | None:
    """The run that it is, or that it is a checkpoint or an export of."""
    for depth in range(3):
        run = RunFolder(location.rstrip("/").rsplit("/", depth)[0] or "/")
        with suppress(OSError):
            if (pins := run.read_pins()) and isinstance(job := run.read_any_job(pins), Job):
                return run, pins, job
    return None


def _columns(there: DataConfig, here: DataConfig) -> Differences:
    lists = {
        "data.numeric": (there.numeric, here.numeric),
        "data.categorical": (there.single_valued, here.single_valued),
        "data.multi_valued": (there.multi_valued, here.multi_valued),
    }
    found: Differences = {key: pair for key, pair in lists.items() if _are_shifted(*pair)}
    if there.numeric and there.numeric_transform != here.numeric_transform:
        found["data.numeric_transform"] = there.numeric_transform, here.numeric_transform
    return found


def _classes(theirs: Json, ours: Json) -> Differences:
    old, new = class_labels(theirs), class_labels(ours)
    moved = sorted(name for name in old.keys() & new.keys() if old[name] != new[name])
    return {f"the label of the class {name!r}": (old[name], new[name]) for name in moved}


def _are_shifted(old: Sequence[str | int], new: Sequence[str | int]) -> bool:
    """Columns may be added at the end."""
    return any(one != other for one, other in zip(old, new, strict=False))


def _ids(tokenizer: bytes) -> dict[str, int]:
    """Added tokens may differ, as between a base model and its chat version."""
    spec = orjson.loads(tokenizer)
    vocabulary, added = spec["model"]["vocab"], {token["id"] for token in spec.get("added_tokens", ())}
    pairs = (
        vocabulary.items()
        if isinstance(vocabulary, dict)
        else ((each[0], at) for at, each in enumerate(vocabulary))
    )
    return {token: id_ for token, id_ in pairs if id_ not in added}
