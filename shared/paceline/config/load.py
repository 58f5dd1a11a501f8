"""Reads and writes job files. Relative paths start at the file's folder, in overrides too."""

import codecs
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import tomli_w

from paceline.base.errors import InputError
from paceline.base.url_secrets import redact
from paceline.base.user_code import names_code
from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.config.data_defaults import fill_in_data_defaults
from paceline.config.job import AnyJob, BaseJob, DataJob, Job, ScriptJob, TablesJob, TrainerJob
from paceline.config.launch import LaunchConfig, LaunchJob
from paceline.config.locations import as_seen_from
from paceline.config.section import Section
from paceline.config.table import anchor_rule
from paceline.storage.folder import open_folder
from paceline.storage.urls import anchor, is_url

J = TypeVar("J", bound=Section)

_LARGEST_FILE_BYTES = 8 << 20
_DEEPEST_NESTING = 32


def load_job(path: str | Path, overrides: Iterable[str] = ()) -> Job:
    return _load(Job, path, overrides)


def load_any_job(path: str | Path, overrides: Iterable[str] = ()) -> AnyJob:
    """`path` may be a script itself. Relative paths then start at the working folder, as they do for it."""
    return _load(ScriptJob, path, overrides) if names_script(path) else load_job(path, overrides)


def names_script(path: str | Path) -> bool:
    return "script" in _read(path)


def load_trainer_job(path: str | Path) -> TrainerJob:
    return _load(TrainerJob, Path(path))


def load_data(path: str | Path) -> tuple[int, DataConfig]:
    job = _load(DataJob, Path(path))
    return job.seed, job.data


def load_launch(path: str | Path, overrides: Iterable[str] = ()) -> LaunchJob:
    return _load(LaunchJob, path, overrides)


def load_out(path: str | Path) -> str:
    """A job's run folder, whatever else its file holds."""
    return anchor(str(_read(Path(path)).get("out", _default_out(Path(path)))), Path(path).parent)


def load_recipe_name(path: str | Path) -> str | None:
    """If the file has one yet."""
    model = _read(Path(path)).get("model")
    return model.get("recipe") if isinstance(model, dict) else None


def asks_for_fsdp(path: str | Path) -> bool:
    """A trainer builds its model before it hears the job's `[train]`, and may have no room for all of it."""
    train = _read(Path(path)).get("train")
    return isinstance(train, dict) and train.get("parallel") == "fsdp"


def load_shard_job(path: str | Path) -> TablesJob:
    """The sections that may name the user's code for a shard, whatever else the file holds."""
    return _load(TablesJob, Path(path))


def load_run_job(raw: bytes, run: str, pins: Callable[[], bytes]) -> Job:
    """From the job.toml of a run folder, which may be at a URL. `pins` reads its pins.json."""
    path = f"{run}/job.toml"
    return _parse(Job, _of_run(_decode(raw, path), run, pins), path, folder_of(path))


def dump_job(job: AnyJob) -> str:
    """`[launch]` is long, and is left out if it sets nothing."""
    unset = {"launch"} if job.launch == LaunchConfig() else None
    return tomli_w.dumps(job.model_dump(exclude_none=True, exclude=unset))


def folder_of(path: str | Path) -> Path:
    """That of a job file. One at a URL has none on this machine, and takes the working folder."""
    return Path() if is_url(str(path)) else Path(path).parent


def _load(kind: type[J], path: str | Path, overrides: Iterable[str] = ()) -> J:
    values = {"out": _default_out(Path(path)), **_read(path)}
    for override in overrides:
        _override(values, override)
    return _parse(kind, values, redact(str(path)), Path() if Path(path).suffix == ".py" else folder_of(path))


def _parse(kind: type[J], values: Json, path: str, folder: Path) -> J:
    _check_depth(values, path)
    fill_in_data_defaults(values, folder)
    if "script" in values and kind not in (ScriptJob, LaunchJob):
        raise InputError(f"{path} is the job of a script, and this needs one with [data] and a recipe")
    of_scripts = ScriptJob.model_fields if "script" in values else {}
    unread = set() if kind is ScriptJob else {*Job.model_fields, *of_scripts} - kind.model_fields.keys()
    try:
        job = kind.parse({key: value for key, value in values.items() if key not in unread})
    except InputError as error:
        raise InputError("\n".join(f"{path}: {line}" for line in str(error).splitlines())) from None
    return _anchored(job, folder)


def _default_out(path: Path) -> str:
    return str(path.absolute().with_name("runs") / path.stem) if path.suffix == ".py" else f"runs/{path.stem}"


def _read(path: str | Path) -> Json:
    return _read_at_url(str(path)) if is_url(str(path)) else _read_on_disk(Path(path))


def _read_at_url(url: str) -> Json:
    run, _, name = url.rpartition("/")
    shown = redact(url)
    if name != "job.toml":
        raise InputError(f"{shown}: only a run folder's job.toml can be read from a URL; download this file")
    try:
        files = open_folder(run)
        raw, pins = files.read(name, 0, _LARGEST_FILE_BYTES + 1), files.read("pins.json")
    except OSError as error:
        raise InputError(f"cannot read the job file {shown}: {error}") from None
    if not (raw and pins):
        raise InputError(f"{shown} is not the job.toml of a run whose training has begun")
    return _of_run(_decode(raw, shown), anchor(run, Path()), lambda: pins)


def _read_on_disk(path: Path) -> Json:
    if path.suffix == ".py":
        if not path.is_file():
            raise InputError(f"there is no script {path}. `paceline init script` writes one.")
        return {"script": str(path)}
    try:
        with path.open("rb") as file:
            raw = file.read(_LARGEST_FILE_BYTES + 1)
    except IsADirectoryError:
        raise InputError(f"{path} is a folder; name a job file, such as {path / 'job.toml'}") from None
    except OSError as error:
        raise InputError(
            f"cannot read the job file {path}: {error.strerror}. `paceline init` writes one."
        ) from None
    values, folder = _decode(raw, str(path)), path.parent
    if path.name == "job.toml" and (folder / "pins.json").is_file() and (folder / "generations").is_dir():
        return _of_run(values, anchor(".", folder), (folder / "pins.json").read_bytes)
    return values


def _of_run(values: Json, run: str, pins: Callable[[], bytes]) -> Json:
    """Where the pins hold no job, 1000 is a default that was written out, and not the user's limit."""
    train = values.get("train")
    if isinstance(train, dict) and train.get("validation_batches") == 1000 and b'\n "job": ' not in pins():
        del train["validation_batches"]
    return as_seen_from(values, run)


def _decode(raw: bytes, path: str) -> Json:
    if len(raw) > _LARGEST_FILE_BYTES:
        raise InputError(
            f"{path} is over {_LARGEST_FILE_BYTES >> 20} MiB, so it is no job file. If it is your data, "
            "name it in the data.path of one; `paceline init` writes one."
        )
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = re.sub(r"\r\n?", "\n", raw.decode("utf-16" if wide else "utf-8-sig"))
        return _check_depth(tomllib.loads(text), path)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (at byte {error.start}); save it as UTF-8") from None
    except RecursionError:
        raise _too_deep(path) from None
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}{_offending_line(text, str(error))}") from None


def _check_depth(values: Json, path: str) -> Json:
    level: list[Any] = [values]
    for _ in range(_DEEPEST_NESTING):
        nested = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in nested for item in items if isinstance(item, dict | list)]
    if level:
        raise _too_deep(path)
    return values


def _too_deep(path: str) -> InputError:
    return InputError(f"{path} nests its lists or tables more than {_DEEPEST_NESTING} deep; flatten them")


def _offending_line(text: str, problem: str) -> str:
    if not (found := re.search(r"line (\d+)", problem)):
        return ""
    line = text.split("\n")[int(found[1]) - 1].strip()[:500]
    odd = next(
        (char for char in line.partition("#")[0] if char in "\u00a0\u200b\u2018\u2019\u201c\u201d"), None
    )
    return f"\n    {line}" + (f"\nReplace {odd!a} with a plain space or quote." if odd else "")


def _override(values: Json, override: object) -> None:
    if not isinstance(override, str):
        raise InputError(f'give each override as an argument, such as "train.steps=100", not {override!r}')
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise InputError(f"{override!r} is not KEY=VALUE, such as train.steps=100")
    *sections, name = key.strip().split(".")
    for section in sections:
        values = values.setdefault(section, {})
        if not isinstance(values, dict):
            raise InputError(f"cannot set {key}: {section} is not a table")
    values[name] = _parse_value(text)


def _parse_value(text: str) -> Any:
    """As TOML where it is TOML, so that a string needs no quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except RecursionError:
        raise _too_deep("an override") from None
    except ValueError:
        return {"True": True, "False": False}.get(text, text)


def _anchored(job: J, folder: Path) -> J:
    update: Json = {}
    if isinstance(job, DataJob):
        update["data"] = job.data.anchored(folder)
    if isinstance(job, TrainerJob):
        update["model"] = job.model.anchored(folder)
    if isinstance(job, TablesJob):
        update["tables"] = {name: anchor_rule(settings, folder) for name, settings in job.tables.items()}
        if job.optimizer:
            named = job.optimizer.model_dump(include={"name", "schedule"})
            own = {key: anchor(each, folder) for key, each in named.items() if names_code(each)}
            update["optimizer"] = job.optimizer.model_copy(update=own)
    if isinstance(job, ScriptJob):
        update |= {"script": anchor(job.script, folder), "working_folder": anchor(job.working_folder, folder)}
    if isinstance(job, BaseJob | LaunchJob):
        update["out"] = anchor(job.out, folder)
        update["launch"] = job.launch.anchored(folder)
    if isinstance(job, Job) and job.train.init_from:
        update["train"] = job.train.model_copy(update={"init_from": anchor(job.train.init_from, folder)})
    return job.model_copy(update=update)
