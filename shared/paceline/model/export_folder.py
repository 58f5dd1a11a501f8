"""Writes a checkpoint's weights for use elsewhere: `model.safetensors`, and a file for each sparse table."""

from collections.abc import Mapping
from functools import partial

from paceline.checkpoint.shard_file import CheckpointReader
from paceline.checkpoint.store import Manifest
from paceline.checkpoint.weights_file import WEIGHTS_FILE, weights_contents
from paceline.storage.folder import Folder, inside
from paceline.storage.outputs import Contents, already_there, first_conflict, write_files
from paceline.tables.sparse.export_file import StoredTable, table_contents, table_file
from paceline.wire.messages.model import Stored


def write_model(
    manifest: Manifest, stored: Stored, exported: Mapping[str, bytes], folder: Folder, *, overwrite: bool
) -> str:
    """With what the recipe has `exported`. Returns the SHA-256 of the weights and then the tables."""
    beside: dict[str, Contents] = {inside(name): partial(list, [data]) for name, data in exported.items()}
    own = partial(weights_contents, manifest.tensors, CheckpointReader(stored))
    weights = {WEIGHTS_FILE: beside.pop(WEIGHTS_FILE, own)}
    for name in sorted(stored.accessors):
        weights[table_file(name)] = partial(table_contents, StoredTable(stored, name))
    if not overwrite and (taken := first_conflict(folder, weights | beside)):
        raise already_there(folder.url(taken))
    write_files(folder, beside, overwrite=True)
    return write_files(folder, weights, overwrite=True)
