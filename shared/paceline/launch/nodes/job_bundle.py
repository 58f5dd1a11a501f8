"""What travels with a job: its settings and the user's code, as one TOML text.

The job keeps the paths that it had where it was launched, since a run is held to them. Only the services
that import the code get a copy of the job that points to where the code was unpacked.
"""

import base64
import glob
import os
import tomllib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import tomli_w

from paceline.base.errors import InputError
from paceline.base.user_code import named_in_imports
from paceline.config.job import AnyJob, Job, ScriptJob, parse_any_job
from paceline.config.locations import file_of, with_locations

BUNDLE = "PACELINE_BUNDLE"
"""The variable in which a scheduler hands it to the head."""
FORMAT = 1
_LONGEST_VARIABLE_BYTES = 120_000  # Linux takes 128 KiB.
_PACKED = "zlib:"


@dataclass(frozen=True)
class JobBundle:
    job: AnyJob
    files: dict[str, str]
    """By their absolute paths."""

    @classmethod
    def of(cls, job: AnyJob) -> Self:
        paths: set[Path] = set()
        for key, file in _code_files(job):
            if not file.is_file():
                raise InputError(f"{key}: there is no file {file}")
            paths |= _with_imports(file)
        if isinstance(job, ScriptJob) and "." in (job.module or ""):
            paths |= set((job.code_folder / str(job.module).partition(".")[0]).glob("**/*.py"))
        for pattern in job.launch.files:
            paths |= _matching(pattern)
        return cls(job, {str(path): _read_text(path) for path in sorted(paths)})

    def dump(self) -> str:
        job = self.job.model_dump(exclude_unset=True, exclude_none=True, exclude={"launch"})
        job["launch"] = self.job.launch.model_dump(exclude_defaults=True)
        # A string of several lines would lose its carriage returns, and the file its digest.
        is_plain = not any("\r" in text for text in self.files.values())
        files = tomli_w.dumps({"files": self.files}, multiline_strings=is_plain)
        return f"{tomli_w.dumps({'format': FORMAT, 'job': job})}\n{files}"

    @classmethod
    def load(cls, text: str) -> Self:
        try:
            if text.startswith(_PACKED):
                text = zlib.decompress(base64.b64decode(text.removeprefix(_PACKED))).decode()
            fields = tomllib.loads(text)
            version, job, files = int(fields["format"]), fields["job"], fields.get("files", {})
        except (ValueError, KeyError, zlib.error) as error:
            raise InputError(f"the job's bundle is damaged: {error!r}") from None
        if version > FORMAT:
            raise InputError("this job was launched by a newer Paceline; install the same version here")
        if odd := [name for name in files if name != os.path.normpath(name) or not name.startswith("/")]:
            raise InputError(f"the job's bundle is damaged: {odd[0]!r} is not an absolute path")
        return cls(parse_any_job(job), files)

    def unpack(self, folder: Path) -> AnyJob:
        """Write the code under `folder`. Returns the job that finds it there."""
        for name, text in self.files.items():
            path = folder / name.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())
        if isinstance(self.job, ScriptJob):
            moved = {"script": f"{folder}{self.job.script}"}
            if not all(Path(name).exists() for name in self.files if not name.endswith(".py")):
                moved["working_folder"] = f"{folder}{self.job.working_folder}"  # Where it finds launch.files.
            return self.job.model_copy(update=moved)
        code = {"model.recipe": self.job.model.recipe_file, **self.job.code_beside_recipe}
        values = self.job.model_dump(exclude_unset=True, exclude_none=True)
        return Job.parse(with_locations(values, lambda key, at: f"{folder}{at}" if code.get(key) else at))


def as_variable(text: str, longest: int = _LONGEST_VARIABLE_BYTES, *, pack: bool = False) -> str:
    """A bundle's text as it is, where that fits in a variable, or else compressed."""
    if pack or len(text.encode()) > longest:
        text = _PACKED + base64.b64encode(zlib.compress(text.encode(), 9)).decode()
    if len(text) > longest:
        raise InputError(
            f"the job and its code take {len(text):,} bytes compressed, and {longest:,} can travel with it. "
            "Install the larger modules in the image as a package, or put their data on a mount."
        )
    return text


def _code_files(job: AnyJob) -> Iterator[tuple[str, Path]]:
    if isinstance(job, ScriptJob):
        yield "script", Path(job.script)
        return
    if job.model.recipe_file:
        yield "model.recipe", job.model.recipe_file
    yield from ((key, Path(file_of(spec))) for key, spec in job.code_beside_recipe.items())


def _with_imports(file: Path) -> set[Path]:
    """The file, and the modules beside it that it imports. A package travels whole."""
    named = named_in_imports(file)
    packages = {file.parent / path.relative_to(file.parent).parts[0] for path in named}
    return named | {path for package in packages if package.is_dir() for path in package.glob("**/*.py")}


def _matching(pattern: str) -> set[Path]:
    names = [pattern] if Path(pattern).is_file() else glob.glob(pattern, recursive=True)  # noqa: PTH207
    if not (files := {path for name in names if (path := Path(name)).is_file()}):
        raise InputError(f"launch.files: no file matches {pattern}")
    return files


def _read_text(path: Path) -> str:
    try:
        return path.read_bytes().decode()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, so it cannot travel; put it on a mount") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
