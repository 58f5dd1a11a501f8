"""`train.init_from`: a new run starts from another run, one of its checkpoints, or a model's folder."""

from paceline.base.errors import InputError
from paceline.base.events import Event, announce, warn
from paceline.checkpoint.run_folder import RunFolder
from paceline.checkpoint.store import MANIFEST, Manifest
from paceline.checkpoint.weights_file import as_shard_file
from paceline.config.job import Job
from paceline.config.tensor_spec import TensorSpec
from paceline.model.warm_start_checks import has_new_columns
from paceline.storage.folder import Folder, open_folder
from paceline.tables.sparse.export_file import table_file
from paceline.tables.sparse.stored_format import CANDIDATES, ROWS
from paceline.wire.messages.model import VALUE, Stored, TableSpec

_OTHER_WAY = (
    "A transformers model that is stored under other names or with another head goes in model.pretrained."
)


def find_start(location: str) -> Folder:
    """The folder of the checkpoint or of the model that is meant."""
    try:
        run, folder = RunFolder(location), open_folder(location)
        if committed := run.checkpoints.committed():
            return open_folder(run.checkpoints.url(committed[0]))
        if folder.exists(MANIFEST) or _weights_files(folder):
            return folder
        if run.is_run():
            raise InputError(f"train.init_from: {location} has no checkpoint yet")
    except NotADirectoryError:
        pass
    except OSError as error:
        raise InputError(f"train.init_from: cannot read {location}: {error}") from None
    raise InputError(f"train.init_from: {location} is not a run folder, a checkpoint or a model's folder")


def warm_start(
    job: Job, optimizer: str | None, tensors: tuple[TensorSpec, ...], tables: tuple[TableSpec, ...]
) -> Stored:
    """`optimizer` is the one whose state the new run's checkpoints hold, if any is wanted."""
    folder = find_start(location := str(job.train.init_from))
    if raw := folder.read(MANIFEST):
        manifest = Manifest.load(raw, folder.url(MANIFEST))
        stored, theirs = manifest.stored_in(folder.location), _forms(manifest.tensors, manifest.tables)
    else:
        manifest, (stored, theirs) = None, _open_model(folder, tensors, tables)
    ours = _forms(tensors, tables)
    unsaved = () if manifest else [each.name for each in tensors if not each.saved_as]
    misfits = [name for name in ours if theirs.get(name) != ours[name] and name not in unsaved]
    if misfits and not (has_new_columns(location, job) and {*misfits} <= {each.name for each in tensors}):
        lines = [f"    {name}: {theirs.get(name, 'absent')} there, {ours[name]} here" for name in misfits[:8]]
        advice = [] if manifest else [_OTHER_WAY]
        raise InputError("\n".join([f"train.init_from: {location} holds another model:", *lines, *advice]))
    source = f"step {manifest.position.step} of {location}" if manifest else location
    announce(Event(f"starting from {source}"))
    if misfits:
        warn(f"the data has new columns, so these start anew: {', '.join(misfits)}")
    stored = stored.with_extents(lambda each: None if each.tensor in misfits else each)
    stored = stored.model_copy(update={"fresh": (*misfits, *unsaved)})
    return (
        _with_state_that_fits(manifest, stored, optimizer, tensors, tables)
        if manifest and optimizer
        else stored
    )


def _weights_files(folder: Folder) -> list[str]:
    return [name for name in folder.names("") if name.startswith("model") and name.endswith(".safetensors")]


def _open_model(
    folder: Folder, tensors: tuple[TensorSpec, ...], tables: tuple[TableSpec, ...]
) -> tuple[Stored, dict[str, str]]:
    """Its values may have any dtype. A shard checks a table as it reads it."""
    names = {key: tensor.name for tensor in tensors for key in tensor.saved_as}
    dtypes, files, forms = {each.name: each.dtype for each in tensors}, [], dict[str, str]()
    for name in _weights_files(folder):
        file, shapes = as_shard_file(folder, name, names)
        files.append(file)
        forms |= {tensor: f"{dtypes[tensor]}{shape}" for tensor, shape in shapes.items()}
    found = tuple(table for table in tables if folder.exists(table_file(table.name)))
    table_files = {table.name: folder.url(table_file(table.name)) for table in found}
    return Stored(folder=folder.location, files=tuple(files), table_files=table_files), forms | _forms(
        (), found
    )


def _with_state_that_fits(
    manifest: Manifest,
    stored: Stored,
    optimizer: str,
    tensors: tuple[TensorSpec, ...],
    tables: tuple[TableSpec, ...],
) -> Stored:
    for table in tables:
        if (written := stored.accessors[table.name]) != table.accessor:
            warn(f"that run's table {table.name} used {written.rule}, whose state is not taken")
    kinds = {tensor.name: _kind_of_state(manifest.optimizer, tensor) for tensor in manifest.tensors}
    trained = (each for each in tensors if each.role == "trained" and each.name not in stored.fresh)
    if all(kinds[tensor.name] == _kind_of_state(optimizer, tensor) for tensor in trained):
        return stored
    warn(f"that run's {manifest.optimizer} kept another kind of state, so only its weights are taken")
    return stored.with_extents(lambda each: each if each.slot in (VALUE, ROWS, CANDIDATES) else None)


def _kind_of_state(optimizer: str, tensor: TensorSpec) -> tuple[object, ...]:
    return (
        tensor.optimizer.get("name", optimizer),
        *(bool(tensor.optimizer.get(key)) for key in ("amsgrad", "centered", "momentum")),
    )


def _forms(tensors: tuple[TensorSpec, ...], tables: tuple[TableSpec, ...]) -> dict[str, str]:
    forms = {tensor.name: f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors}
    return forms | {f"table {table.name}": f"dim {table.config.dim}" for table in tables}
