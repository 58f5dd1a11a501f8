"""`train.init_from`: a new run starts with the weights, tables and optimizer state of another run."""

import logging

from paceline.base.errors import InputError
from paceline.checkpoint.run_folder import RunFolder
from paceline.config.tensor_spec import TensorSpec
from paceline.tables.sparse.stored_format import CANDIDATES, ROWS
from paceline.wire.messages.model import VALUE, Stored, TableSpec
from paceline_coordinator.protocol.pinned_run import PinnedRun

log = logging.getLogger(__name__)


def warm_start_from(location: str, run: PinnedRun) -> Stored:
    store = RunFolder(location).checkpoints
    if not (committed := store.committed()):
        raise InputError(f"train.init_from: {location} has no checkpoint")
    manifest, stored = store.open(committed[0])
    theirs = _forms(manifest.tensors, manifest.tables)
    differences = [
        f"    {name}: {theirs.get(name, 'absent')} there, {form} here"
        for name, form in _forms(run.tensors, run.tables).items()
        if theirs.get(name) != form
    ]
    if differences:
        raise InputError("\n".join([f"train.init_from: {location} holds another model:", *differences[:8]]))
    log.info("starting from step %d of %s", manifest.position.step, location)
    for table in run.tables:
        if (written := stored.accessors[table.name]) != table.accessor:
            log.warning("that run's table %s used %s, whose state is not taken", table.name, written.rule)
    kinds = {tensor.name: _kind_of_state(manifest.optimizer, tensor) for tensor in manifest.tensors}
    trained = (tensor for tensor in run.tensors if tensor.role == "trained")
    if all(kinds[tensor.name] == _kind_of_state(run.stepper, tensor) for tensor in trained):
        return stored
    log.warning("that run's %s kept another kind of state, so only its weights are taken", manifest.optimizer)
    kept = (VALUE, ROWS, CANDIDATES)
    files = [
        file.model_copy(update={"extents": tuple(extent for extent in file.extents if extent.slot in kept)})
        for file in stored.files
    ]
    return stored.model_copy(update={"files": tuple(files)})


def _kind_of_state(optimizer: str, tensor: TensorSpec) -> tuple[object, ...]:
    return (
        tensor.optimizer.get("name", optimizer),
        *(bool(tensor.optimizer.get(key)) for key in ("amsgrad", "centered", "momentum")),
    )


def _forms(tensors: tuple[TensorSpec, ...], tables: tuple[TableSpec, ...]) -> dict[str, str]:
    forms = {tensor.name: f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors}
    return forms | {f"table {table.name}": f"dim {table.config.dim}" for table in tables}
