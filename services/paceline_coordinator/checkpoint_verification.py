"""Checks a run's checkpoints against their checksums."""

import sys

from paceline.base.errors import InputError
from paceline.base.terminal import echo
from paceline.checkpoint.run_folder import open_run
from paceline.checkpoint.shard_file import CheckpointReader, DamagedCheckpoint
from paceline.checkpoint.store import CheckpointId, CheckpointStore


def verify_checkpoints(location: str) -> None:
    store = open_run(location).checkpoints
    if not (committed := store.committed()):
        raise InputError(f"{location} has no checkpoint")
    damaged = 0
    for checkpoint in committed:
        try:
            echo(f"{checkpoint.name}  sound, {_read_all(store, checkpoint):,} bytes")
        except DamagedCheckpoint as damage:
            damaged += 1
            echo(f"{checkpoint.name}  damaged: {damage}")
    if damaged:
        raise DamagedCheckpoint(f"{damaged} of {len(committed)} checkpoints are damaged")


def _read_all(store: CheckpointStore, checkpoint: CheckpointId) -> int:
    _, stored = store.open(checkpoint)
    reader = CheckpointReader(stored)
    tensors = {extent.tensor for file in stored.files for extent in file.extents}
    return sum(len(values.data) for name in sorted(tensors) for values in reader.read(name, 0, sys.maxsize))
