"""How much memory this process can still take, which decides whether a snapshot fits."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_VERSIONS = {
    "": ("sys/fs/cgroup", "memory.max", ("anon", "shmem")),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
"""For cgroups v2 and v1, by controller: the mount, the limit, and the uses that the kernel cannot reclaim."""


def free_memory(root: Path = Path("/")) -> int:
    """What the machine has to spare, and the limits of a container or of a scheduler's job allow."""
    return min([psutil.virtual_memory().available, *_free_in_cgroups(root)])


def _free_in_cgroups(root: Path) -> Iterator[int]:
    """The limit may be on any group above this process's own, as it is under Slurm."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controller, own in (line.split(":", 2) for line in lines):
        if controller not in _VERSIONS:
            continue
        mount, limit, uses = _VERSIONS[controller]
        for group in (Path(own), *Path(own).parents):
            folder = root / mount / group.relative_to("/")
            with suppress(OSError, ValueError, KeyError):  # It is not mounted here, or has no limit.
                allowed = int((folder / limit).read_text())
                used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield allowed - sum(int(used[name]) for name in uses)
