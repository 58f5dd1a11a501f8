"""Writes a finished run's `model/` folder: the weights from its checkpoint, and the rest from a trainer."""

from paceline.checkpoint.run_folder import MODEL, RunFolder
from paceline.checkpoint.shard_file import DamagedCheckpoint
from paceline.checkpoint.store import Manifest
from paceline.model.export_folder import describe_export, write_model
from paceline.storage.folder import open_folder
from paceline.wire.messages.model import Stored
from paceline.wire.messages.shards import Damaged, ShardState
from paceline.wire.messages.training import Export, Exported
from paceline_coordinator.members import Members
from paceline_coordinator.protocol.recovery import Recovery
from paceline_coordinator.run_folder_io import FolderThread


async def export(
    members: Members, disk: FolderThread, recovery: Recovery, step: int, *, is_last: bool
) -> str:
    """Returns the SHA-256 of the weights."""
    plan, (manifest, stored) = recovery.plan, await disk.run(_open, disk.folder, step)
    stored = manifest.as_model(stored)
    if plan.train.ema_decay or not is_last:  # A trainer reads the shards, and may not reach the run folder.
        for shard, load in recovery.export_orders(manifest.position, stored).items():
            if isinstance(answer := await members.ask(shard, load, ShardState), Damaged):
                raise DamagedCheckpoint(answer.cause)
    order = Export(plan=plan, step=step, stored=stored if plan.ranks else None)
    files = await members.with_a_trainer(lambda trainer: _fetch(members, trainer, order))
    return await disk.run(_write, disk.folder, manifest, stored, files)


async def _fetch(members: Members, trainer: str, order: Export) -> dict[str, bytes]:
    files = {}
    for number, (name, size) in enumerate((await members.ask(trainer, order, Exported)).files):
        data = bytearray()
        while len(data) < size:
            piece = order.model_copy(update={"file": number, "offset": len(data)})
            data += (await members.ask(trainer, piece, Exported)).data
        files[name] = bytes(data)
    return files


def _open(folder: RunFolder, step: int) -> tuple[Manifest, Stored]:
    checkpoint = next((each for each in folder.checkpoints.committed() if each.step == step), None)
    if checkpoint is None:
        raise DamagedCheckpoint(f"the checkpoint of step {step} has vanished from {folder.location}")
    return folder.checkpoints.open(checkpoint)


def _write(folder: RunFolder, manifest: Manifest, stored: Stored, files: dict[str, bytes]) -> str:
    describe_export(folder, manifest.position.step, model := open_folder(folder.files.url(MODEL)))
    return write_model(manifest, stored, files, model, overwrite=True)
