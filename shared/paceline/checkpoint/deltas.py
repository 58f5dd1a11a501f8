"""A run's deltas, by which a server follows it between checkpoints.

Each is a folder `deltas/step-S-gen-G` with the dense weights and the rows that have changed. Like a
checkpoint, it counts once it has a manifest.
"""

import re

from paceline.checkpoint.manifest import BaseManifest
from paceline.checkpoint.store import MANIFEST, CheckpointId
from paceline.storage.folder import Folder
from paceline.wire.messages.model import ShardFile, Stored

DELTAS = "deltas"
_NEWEST_KEPT = 60


class DeltaManifest(BaseManifest):
    step: int
    version: str
    bases: tuple[str, ...]
    """The versions that it applies to: that of the delta before it, and those of checkpoints in between."""
    files: tuple[ShardFile, ...]


def in_time(checkpoint: CheckpointId) -> tuple[int, int]:
    """The order in which they were written. After a rollback, a later one has an earlier step."""
    return checkpoint.generation, checkpoint.step


class DeltaStore:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def url(self, delta: CheckpointId) -> str:
        return self._folder.url(_name(delta))

    def listed(self) -> list[CheckpointId]:
        """Oldest first, committed or not."""
        matches = (re.fullmatch(r"step-(\d+)-gen-(\d+)", name) for name in self._folder.names(DELTAS))
        return sorted((CheckpointId(int(m[1]), int(m[2])) for m in matches if m), key=in_time)

    def open(self, delta: CheckpointId) -> tuple[DeltaManifest, Stored] | None:
        if (raw := self._folder.read(name := f"{_name(delta)}/{MANIFEST}")) is None:
            return None
        manifest = DeltaManifest.load(raw, self._folder.url(name))
        return manifest, Stored(folder=self.url(delta), files=manifest.files)

    def commit(self, delta: CheckpointId, manifest: DeltaManifest) -> None:
        self._folder.write(f"{_name(delta)}/{MANIFEST}", manifest.dump())

    def prune(self, checkpoint: CheckpointId) -> None:
        """Those that this checkpoint has made needless, but for some that a server may be about to read."""
        for delta in self.listed()[:-_NEWEST_KEPT]:
            if in_time(delta) <= in_time(checkpoint):
                self._folder.remove(f"{_name(delta)}/{MANIFEST}")
                self._folder.remove(_name(delta))


def _name(delta: CheckpointId) -> str:
    return f"{DELTAS}/step-{delta.step:08}-gen-{delta.generation}"
