"""What a template loads ahead of time, and what each fork must have of its own."""

import ctypes
import functools
import gc
import importlib
import importlib.util
import os
import re
import sys
import weakref
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel

_LIGHT_MODULES = (
    "paceline_coordinator",
    "paceline_loader",
    "paceline_tokenizer",
    "paceline.client.loader.worker",
)
_LIGHT_VERBS = ("bus", "logs", "scale", "status", "stop")
_LEFT_OUT = re.compile(r"__main__|templates|dlc|tensorboard")
"""Programs, and what needs an optional package, which a test may want to hide."""
_OWN_MEMORY = r"^(\w+)-(\w+) rw-p \w+ 00:00 0 +(?:\[heap\])?$"
_MADV_COLLAPSE = 25


def import_for(program, arguments):
    """torch waits until a program may need it, so that a few quick tests stay quick."""
    _load_light()
    is_tool = program == "paceline_launcher" and "".join(arguments[:1]) in _LIGHT_VERBS
    if not (is_tool or program in _LIGHT_MODULES):
        _load_heavy()


def renew_libraries():
    """Forks that shared their random numbers would agree even where the product forgot to seed."""
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        if threads := os.environ.get("OMP_NUM_THREADS"):
            torch.set_num_threads(int(threads))


@functools.cache
def _load_light():
    with _lasting():
        _import("fsspec", "fsspec.implementations.local", "numpy.ma", "pydantic.type_adapter")
        _import_packages("paceline.data", "paceline_coordinator", "paceline_launcher")
        _import_packages("paceline_loader", "paceline_tokenizer")
        _build_models(BaseModel)


@functools.cache
def _load_heavy():
    with _lasting():
        from numba.core.registry import cpu_target

        cpu_target.target_context.refresh()  # Or else the first kernel of each process would.
        _import("torch._dynamo", "transformers.models.llama.modeling_llama")
        _import_packages("paceline", "paceline_params", "paceline_trainer", "paceline_server")
        _build_models(BaseModel)


@contextmanager
def _lasting():
    """A collection in a fork would copy every page that it scans."""
    gc.disable()
    yield
    for finalizer in weakref.finalize._registry:
        finalizer.atexit = False  # torch would take its operators apart in each fork.
    gc.freeze()
    gc.enable()
    _use_huge_pages()


def _use_huge_pages():
    """A fork and an exit walk the page tables, which so shrink to a third. Linux before 6.1 declines."""
    madvise = ctypes.CDLL(None).madvise
    for start, end in re.findall(_OWN_MEMORY, Path("/proc/self/maps").read_text(), re.MULTILINE):
        size = int(end, 16) - int(start, 16)
        madvise(ctypes.c_void_p(int(start, 16)), ctypes.c_size_t(size), _MADV_COLLAPSE)


def _import(*modules):
    for module in modules:
        with suppress(Exception):  # A process that needs a broken module meets the error itself.
            importlib.import_module(module)


def _import_packages(*packages):
    for package in packages:
        folder = Path(importlib.util.find_spec(package).origin).parent
        paths = sorted(path.relative_to(folder).with_suffix("") for path in folder.rglob("*.py"))
        names = (".".join((package, *path.parts)).removesuffix(".__init__") for path in paths)
        _import(*(name for name in names if not _LEFT_OUT.search(name)))


def _build_models(base):
    """The project leaves each model's validator until its first use."""
    for model in base.__subclasses__():
        if model.__module__.startswith("paceline"):
            model.model_rebuild(raise_errors=False)
        _build_models(model)
