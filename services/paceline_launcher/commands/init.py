"""`paceline init`: files to start from."""

from importlib.resources import files
from pathlib import Path
from typing import Literal

from paceline.base.errors import InputError
from paceline.base.terminal import echo

_FILES = {
    "lm": {"job.toml": "lm.toml"},
    "ctr": {"job.toml": "ctr.toml"},
    "gan": {"job.toml": "gan.toml"},
    "custom": {"job.toml": "custom.toml", "recipe.py": "recipe.py.txt"},
    "script": {"train.py": "train.py.txt"},
}


def template(name: str) -> str:
    return (files("paceline_launcher") / "templates" / name).read_text(encoding="utf-8")


def init(kind: Literal["lm", "ctr", "gan", "custom", "script"] = "lm", /, *, folder: Path = Path()) -> None:
    write_job(kind, folder)


def write_job(kind: str, folder: Path) -> None:
    targets = {folder / name: source for name, source in _FILES[kind].items()}
    if taken := next(filter(Path.exists, targets), None):
        raise InputError(f"{taken} exists already; move it, or choose another --folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, source in targets.items():
            path.write_text(template(source), encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    echo(f"wrote {' and '.join(map(str, targets))}")
    first = "Put your data and model into it" if kind == "script" else "Set data.path to your data"
    echo(f"{first}, then run: paceline run {next(iter(targets))}")
