"""A run's checkpoints.

Each is a folder `checkpoints/step-S-gen-G` with a file from every shard. It counts once it has a manifest,
which is written last, so a kill or a full disk leaves only a folder that nobody reads.
Frozen parameters are written once, into `frozen/`, and every manifest lists those files too.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from paceline.checkpoint.manifest import BaseManifest
from paceline.checkpoint.shard_file import DamagedCheckpoint
from paceline.config.tensor_spec import TensorSpec
from paceline.storage.folder import Folder
from paceline.wire.messages.model import ShardFile, Stored, TableSpec
from paceline.wire.messages.shards import Position

CHECKPOINT_SECONDS = 180.0
"""Between two checkpoints, unless `checkpoint_every` is set."""
_NEWEST_KEPT = 3
FROZEN = "frozen"
MANIFEST = "manifest.json"
_DAMAGED = "damaged.txt"


class CheckpointId(NamedTuple):
    step: int
    generation: int

    @property
    def name(self) -> str:
        return f"checkpoints/step-{self.step:08}-gen-{self.generation}"


def thinned(newest_first: list[CheckpointId], keep: int) -> list[CheckpointId]:
    """The newest few, and others spread over the run. The one that leaves the least gap goes first."""
    if keep <= _NEWEST_KEPT:
        return newest_first[:keep]
    kept = list(newest_first)
    while len(kept) > keep:
        steps = [*(each.step for each in kept), 0]
        del kept[min(range(_NEWEST_KEPT, len(kept)), key=lambda at: steps[at - 1] - steps[at + 1])]
    return kept


class Manifest(BaseManifest):
    position: Position
    optimizer: str
    tensors: tuple[TensorSpec, ...]
    tables: tuple[TableSpec, ...] = ()
    files: tuple[ShardFile, ...]

    def stored_in(self, folder: str) -> Stored:
        accessors = {table.name: table.accessor for table in self.tables}
        frozen = f"{folder.rsplit('/', 2)[0]}/{FROZEN}"
        return Stored(folder=folder, files=self.files, accessors=accessors, frozen_folder=frozen)

    def as_model(self, stored: Stored) -> Stored:
        """The weights that are validated and exported: after a step, the moving average if there is one."""
        return stored.averaged() if self.position.step else stored


class CheckpointStore:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def url(self, checkpoint: CheckpointId) -> str:
        return self._folder.url(checkpoint.name)

    def committed(self) -> list[CheckpointId]:
        """Newest first."""
        return [found for found in self._all() if self._has(found, MANIFEST)]

    def last_sound_step(self) -> int:
        return next((found.step for found in self._all() if self._is_intact(found)), 0)

    def open(self, checkpoint: CheckpointId) -> tuple[Manifest, Stored]:
        name = f"{checkpoint.name}/{MANIFEST}"
        manifest = Manifest.load(self._folder.read(name) or b"", self._folder.url(name))
        return manifest, manifest.stored_in(self.url(checkpoint))

    def frozen_files(self) -> tuple[ShardFile, ...]:
        """Those of the newest intact checkpoint, which later ones share."""
        for checkpoint in filter(self._is_intact, self._all() if self._folder.names(FROZEN) else ()):
            with suppress(DamagedCheckpoint):
                return tuple(file for file in self.open(checkpoint)[0].files if file.is_frozen)
        return ()

    def prune_frozen(self, in_use: Iterable[ShardFile], generation: int) -> None:
        """Delete what checkpoints that never came about have left."""
        unused = set(self._folder.names(FROZEN)) - {file.name for file in in_use}
        for checkpoint in self.committed() if unused else ():
            with suppress(DamagedCheckpoint):
                unused -= {file.name for file in self.open(checkpoint)[0].files}
        for name in unused:
            if (written := re.match(r"gen-(\d+)-", name)) and int(written[1]) <= generation:
                self._folder.remove(f"{FROZEN}/{name}")

    def commit(self, checkpoint: CheckpointId, manifest: Manifest) -> None:
        self._folder.write(f"{checkpoint.name}/{MANIFEST}", manifest.dump())

    def mark_damaged(self, checkpoint: CheckpointId, cause: str) -> None:
        """A marked checkpoint is not among those kept. It is still tried, since it may have been mended."""
        self._folder.write(f"{checkpoint.name}/{_DAMAGED}", f"{cause}\n".encode())

    def unmark(self, checkpoint: CheckpointId) -> None:
        if self._has(checkpoint, _DAMAGED):
            self._folder.remove(f"{checkpoint.name}/{_DAMAGED}")

    def discard(self, checkpoint: CheckpointId) -> None:
        self._folder.remove(f"{checkpoint.name}/{MANIFEST}")
        self._folder.remove(checkpoint.name)

    def prune(self, keep: int, generation: int, needed: Iterable[int] = ()) -> None:
        """Keep `keep` intact ones, and the newest up to each `needed` step. Later generations' stay."""
        ours = [found for found in self._all() if found.generation <= generation]
        intact = list(filter(self._is_intact, ours))
        kept = {
            *thinned(intact, keep),
            *(next((each for each in intact if each.step <= step), None) for step in needed),
        }
        for checkpoint in set(ours) - kept:
            self.discard(checkpoint)

    def _all(self) -> list[CheckpointId]:
        matches = (re.fullmatch(r"step-(\d+)-gen-(\d+)", name) for name in self._folder.names("checkpoints"))
        return sorted((CheckpointId(int(m[1]), int(m[2])) for m in matches if m), reverse=True)

    def _is_intact(self, checkpoint: CheckpointId) -> bool:
        """By its file names alone. A fenced coordinator may have put a manifest into a pruned folder."""
        names = self._folder.names(checkpoint.name)
        return MANIFEST in names and _DAMAGED not in names and len(names) > 1

    def _has(self, checkpoint: CheckpointId, file: str) -> bool:
        return self._folder.exists(f"{checkpoint.name}/{file}")
