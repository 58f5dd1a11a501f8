"""A save's folder: a file from every shard, and `tables.json`, which is written last and commits them.

The files are named after their save. So a folder can be saved to again, and always holds a whole one.
"""

import re

from paceline.base.errors import InputError, JobError
from paceline.checkpoint import store
from paceline.checkpoint.manifest import BaseManifest
from paceline.storage.folder import open_folder
from paceline.wire.messages.model import ShardFile, Stored
from paceline.wire.messages.table_calls import SaveCall, SaveMode, TableDefinition
from paceline.wire.row_layout import Accessor

MANIFEST = "tables.json"


class SaveManifest(BaseManifest):
    save: str
    mode: SaveMode
    global_step: int
    definitions: dict[str, TableDefinition]
    accessors: dict[str, Accessor]
    follows: dict[str, str]
    files: tuple[ShardFile, ...]

    def stored(self, folder: str) -> Stored:
        return Stored(folder=folder, files=self.files, accessors=self.accessors)


def file_name(save: str, shard: int) -> str:
    return f"{save}-shard-{shard}.bin"


def read_manifest(folder: str) -> SaveManifest:
    if manifest := find_manifest(folder):
        return manifest
    if raw := open_folder(folder).read(store.MANIFEST):
        return _of_job(store.Manifest.load(raw, f"{folder}/{store.MANIFEST}"), folder)
    raise InputError(
        f"there is no {folder}/{MANIFEST}; name a folder that `save` wrote, as the shards see it"
    )


def _of_job(manifest: store.Manifest, folder: str) -> SaveManifest:
    """The sparse tables of a job's checkpoint, which lie in its files as they do in a save's."""
    if not manifest.tables:
        raise InputError(f"the model in {folder} has no sparse table")
    configs = {each.name: each.config.model_copy(update={"init_from": None}) for each in manifest.tables}
    return SaveManifest(
        save=manifest.position.version,
        mode="checkpoint",
        global_step=manifest.position.step,
        definitions={name: TableDefinition(name=name, sparse=config) for name, config in configs.items()},
        accessors={each.name: each.accessor for each in manifest.tables},
        follows={},
        files=tuple(file for file in manifest.files if re.fullmatch(r"shard-[0-9]+\.bin", file.name)),
    )


def find_manifest(folder: str) -> SaveManifest | None:
    if (raw := open_folder(folder).read(MANIFEST)) is None:
        return None
    manifest = SaveManifest.load(raw, f"{folder}/{MANIFEST}", "; use another folder")
    _check_names(manifest, folder)
    return manifest


def _check_names(manifest: SaveManifest, folder: str) -> None:
    """These files are read, and deleted by the next save, so none may lie elsewhere."""
    for file in manifest.files:
        if not re.fullmatch(r"[0-9a-f]+-shard-[0-9]+\.bin", file.name):
            raise InputError(f"the save in {folder} names {file.name!r}, which is no shard's file")


def check_replaceable(call: SaveCall) -> SaveManifest | None:
    """Returns the save that the folder holds, if any. Raises if the new one would lose some of it."""
    old = find_manifest(call.folder)
    if old and (old.mode != call.mode or old.mode == "delta" or old.definitions.keys() - call.tables):
        raise InputError(
            f"{call.folder} holds a {old.mode} of {', '.join(old.definitions)}, which this would destroy; "
            "save to another folder"
        )
    return old


def commit(call: SaveCall, manifest: SaveManifest) -> None:
    _check_names(manifest, call.folder)
    if (found := find_manifest(call.folder)) and found.save == call.save:
        return  # The last process of this shard has committed it, and died before it answered.
    folder, old = open_folder(call.folder), check_replaceable(call)
    for file in manifest.files:
        if not folder.exists(file.name):
            raise JobError(f"shard 0 cannot see {folder.url(file.name)}; use a folder that all share")
    folder.write(MANIFEST, manifest.dump())
    for file in old.files if old else ():
        folder.remove(file.name)


def check_chain(name: str, saves: list[tuple[str, SaveManifest]]) -> None:
    """The saves must be one checkpoint, or a base and its deltas with none left out."""
    before: SaveManifest | None = None
    for folder, manifest in saves:
        if name not in manifest.definitions:
            raise InputError(f"{folder} has no table {name!r}")
        if (before is None) == (manifest.mode == "delta") or (before and before.mode == "checkpoint"):
            raise InputError(f"{folder} is a {manifest.mode}; load one checkpoint, or a base and its deltas")
        if before and manifest.follows.get(name, before.save) != before.save:
            raise InputError(
                f"{folder} does not follow the save before it, for table {name!r}; "
                "give the base and every one of its deltas, in order"
            )
        before = manifest


def check_fit(table: TableDefinition, accessor: Accessor | None, folder: str, manifest: SaveManifest) -> None:
    """Weights need the same shape. A checkpoint's optimizer state also needs the same rule."""
    ours, theirs = _shape_and_optimizer(table), _shape_and_optimizer(manifest.definitions[table.name])
    if ours[0] != theirs[0]:
        raise InputError(f"table {table.name!r} is {ours[0]}, but {theirs[0]} in {folder}")
    if manifest.mode == "checkpoint" and (ours, accessor) != (theirs, manifest.accessors.get(table.name)):
        raise InputError(
            f"table {table.name!r} has the optimizer {ours[1]}, whose state is not that of {theirs[1]} "
            f"in {folder}; a base carries the weights alone"
        )


def _shape_and_optimizer(table: TableDefinition) -> tuple[str, str]:
    if table.sparse:
        return f"sparse with dim {table.sparse.dim}", table.sparse.optimizer
    assert table.dense
    return f"dense with {table.dense.size:,} elements", table.dense.optimizer
