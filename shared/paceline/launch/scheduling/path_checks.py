"""The paths that each service of a job uses, and whether it will find them where it runs."""

import re
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, get_args

from paceline.base.errors import InputError
from paceline.config.data import Split
from paceline.config.job import AnyJob, ScriptJob
from paceline.config.launch import SERVICES
from paceline.launch.backends.base import Scheduler


class PathUse(NamedTuple):
    key: str
    path: str
    service: str
    writes: bool = False


def uses_of(job: AnyJob) -> list[PathUse]:
    """URLs and hub ids are left out, as is the code, which travels."""
    return [use for use in locations_of(job) if use.path.startswith("/")]


def locations_of(job: AnyJob) -> list[PathUse]:
    if isinstance(job, ScriptJob):
        return [PathUse("out", job.out, service, writes=True) for service in ("coordinator", "trainer")]
    savers = ["coordinator", "params", *(["trainer"] if job.train.trainers_hold_weights else [])]
    named = [
        ("out", job.out, savers, True),
        ("train.init_from", job.train.init_from, savers, False),
        ("model.pretrained", job.model.options.get("pretrained"), ["trainer"], False),
        ("data.tokenizer", job.data.tokenizer, ["loader", "tokenizer", "trainer"], False),
        ("data.cache_dir", job.data.cache_dir, ["loader"], True),
    ]
    named += [
        (f"tables.{name}.init_from", each.get("init_from"), ["params"], False)
        for name, each in job.tables.items()
    ]
    finds_classes = job.model.recipe == "classify" and not job.data.classes
    for split in get_args(Split):
        readers = ["loader", *(["trainer"] if finds_classes and split == "train" else [])]
        for source in job.data.sources(split):
            key = "data.path" if split == "train" else f"data.{split}"
            named += [(key, _root(location), readers, False) for location in source.locations(split)]
    return [
        PathUse(key, path, service, writes)
        for key, path, services, writes in named
        if isinstance(path, str)
        for service in services
    ]


def by_service(uses: list[PathUse]) -> dict[str, dict[str, bool]]:
    in_order = sorted(uses, key=lambda use: (use.path, use.writes))
    return {name: {use.path: use.writes for use in in_order if use.service == name} for name in SERVICES}


def check_mounted(uses: list[PathUse], scheduler: Scheduler) -> None:
    for key, path, service, writes in uses:
        mounts = [mount for mount in scheduler.mounts(service) if mount.holds(path)]
        if not mounts and (fix := scheduler.explain_unmounted(service)):
            raise InputError(f"{key}: on {scheduler.NAME}, the {service} would not see {path}. {fix}")
        if writes and mounts and (inner := max(mounts, key=lambda mount: len(mount.target))).is_read_only:
            raise InputError(f'{key}: the {service} writes to {path}; remove ":ro" from {inner.target}')


def is_elsewhere(use: PathUse, scheduler: Scheduler) -> bool:
    """Whether the path lies on a mount that this machine does not have."""
    mounts = scheduler.mounts(use.service)
    return any(mount.holds(use.path) and not Path(mount.target).exists() for mount in mounts)


def _root(location: str) -> str:
    """The file or folder that holds all that a location names."""
    if not location.startswith("/") or Path(location).exists():
        return location
    if re.fullmatch(r".+\.py:\w+", location):
        return str(Path(location).parent)
    return str(Path(*takewhile(lambda part: not re.search(r"[*?\[{]", part), Path(location).parts)))
