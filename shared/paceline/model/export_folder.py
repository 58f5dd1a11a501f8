"""Writes a checkpoint's weights for use elsewhere: `model.safetensors`, and a file for each sparse table."""

from collections.abc import Mapping
from functools import partial

from paceline.checkpoint.run_folder import JOB, PINS, SUMMARY, RunFolder, Summary
from paceline.checkpoint.shard_file import CheckpointReader
from paceline.checkpoint.store import Manifest
from paceline.checkpoint.weights_file import WEIGHTS_FILE, weights_contents
from paceline.config.locations import PINNED_CODE, PINNED_TOKENIZER
from paceline.data.text.vocabulary import FILES
from paceline.storage.folder import Folder, inside
from paceline.storage.outputs import Contents, already_there, first_conflict, write_files
from paceline.tables.sparse.export_file import StoredTable, table_contents, table_file
from paceline.wire.messages.model import Stored

DESCRIPTION = "paceline"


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


def describe_export(run: RunFolder, step: int, folder: Folder) -> None:
    """Leave in it as much of the run as a server needs. Models that predict nothing get none of it."""
    if (
        not (pins := run.read_pins())
        or not (job := run.read_job(pins))
        or job.model.recipe in ("lm", "dpo", "gan")
    ):
        return
    code = (f"{PINNED_CODE}/{name}" for name in pins.model.identity.sources)
    for name in (JOB, PINS, *code, *(f"{PINNED_TOKENIZER}/{name}" for name in FILES)):
        if (data := run.files.read(name)) is not None:
            folder.write(f"{DESCRIPTION}/{name}", data)
    folder.write(f"{DESCRIPTION}/{SUMMARY}", Summary(state="succeeded", steps=step).dump())
