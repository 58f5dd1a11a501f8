"""Loads a class or a function that a job file names as "my_file.py:MyClass"."""

import ast
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

from paceline.base.digest import digest
from paceline.base.errors import InputError, suggest

T = TypeVar("T")


def names_code(spec: object) -> bool:
    """Whether it has the form "my_file.py:name"."""
    file, _, name = str(spec).rpartition(":")
    return file.endswith(".py") and name.isidentifier()


def load_function(spec: str, key: str) -> Callable[..., Any]:
    path, name, module = _load_module(spec, key)
    if not callable(function := vars(module).get(name)):
        choice = suggest(name, [found for found, value in vars(module).items() if callable(value)])
        raise InputError(f"{key}: {path} has no function named {name!r}. {choice}")
    return cast(Callable[..., Any], function)


def load_class(spec: str, base: type[T], key: str) -> type[T]:
    """`key` is the setting that holds `spec`, for error messages."""
    path, name, module = _load_module(spec, key)
    classes = {
        found: value
        for found, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, base) and value is not base
    }
    if name not in classes:
        package = "torch.optim" if base.__module__.startswith("torch") else "paceline"
        fix = suggest(name, classes) if classes else f"Write it as `class {name}({package}.{base.__name__})`."
        raise InputError(f"{key}: {path} has no {base.__name__} named {name!r}. {fix}")
    return classes[name]


def _load_module(spec: str, key: str) -> tuple[Path, str, ModuleType]:
    file, _, name = spec.rpartition(":")
    path = Path(file).absolute()
    if not path.is_file():
        raise InputError(f"{key}: there is no file {path}")
    try:
        return path, name, _import(path)
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise InputError(f"{key}: {where} does not import: {type(error).__name__}: {error}") from None


def imported_beside(file: Path) -> list[str]:
    """The relative paths of a user's file, and of the modules from its folder that it uses."""
    found = {path.relative_to(file.parent).as_posix() for path in named_in_imports(file)}
    beside = {path.name.partition(".")[0] for path in file.parent.iterdir()}
    for name in list(sys.modules):
        module = sys.modules.get(name) if name.partition(".")[0] in beside else None
        source = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if isinstance(source, str) and source.startswith(str(file.parent)):
            relative = Path(os.path.relpath(source, file.parent))
            if relative.parts[0].partition(".")[0] == name.partition(".")[0]:  # Not in a .venv there, say.
                found.add(relative.as_posix())
    return sorted(found)


def named_in_imports(file: Path) -> set[Path]:
    """The file, and the modules beside it that its import statements lead to, also those within functions."""
    found, unread = {file}, [file]
    while unread:
        for module in _imported_modules(unread.pop(), file.parent):
            paths = (module.with_name(f"{module.name}.py"), module / "__init__.py")
            new = {path for path in paths if path.is_file() and path.is_relative_to(file.parent)} - found
            found |= new
            unread += new
    return found


def _imported_modules(file: Path, root: Path) -> Iterator[Path]:
    """As paths with no suffix, and with the packages on the way to each."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, OSError):
        return  # Whoever imports it will say what is wrong.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            start, names = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= len(file.parents):
            start = file.parents[node.level - 1] if node.level else root
            names = [f"{node.module or ''}.{alias.name}".strip(".") for alias in node.names]
        else:
            continue
        for parts in (name.split(".") for name in names):
            yield from (start.joinpath(*parts[: count + 1]) for count in range(len(parts)))


@cache
def _import(path: Path) -> ModuleType:
    """As a script would run: the modules beside it can be imported."""
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{digest(str(path))}", path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module
