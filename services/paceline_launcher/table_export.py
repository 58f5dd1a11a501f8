"""`paceline export --tables`: a checkpoint's sparse tables, whole or as a delta. It needs no torch."""

from paceline.checkpoint.reading import reading_checkpoint
from paceline.checkpoint.run_folder import open_run
from paceline.checkpoint.table_file import StoredTable, table_contents, table_file
from paceline.errors import InputError
from paceline.storage.folder import Folder, open_folder
from paceline.terminal import echo
from paceline.wire.messages.model import Stored


def export_tables(location: str, to: str | None, step: int | None, since: str | None) -> None:
    run = open_run(location)
    with reading_checkpoint(run, step) as (manifest, stored):
        if not stored.accessors:
            raise InputError(f"the model of {location} has no sparse table")
        name = f"exports/{'delta' if since else 'step'}-{manifest.position.step}"
        _write(stored, _earlier(since, stored) if since else None, open_folder(to or run.files.url(name)))


def _write(stored: Stored, earlier: Stored | None, folder: Folder) -> None:
    for name in stored.accessors:
        before = StoredTable(earlier, name) if earlier else None
        with folder.writer(table_file(name)) as file:
            for data in table_contents(StoredTable(stored, name), before):
                file.write(data)
        echo(folder.url(table_file(name)))


def _earlier(location: str, later: Stored) -> Stored:
    run = open_run(location)
    _, stored = run.checkpoints.open(run.choose_checkpoint(None))
    for name, accessor in later.accessors.items():
        if name not in stored.accessors or stored.accessors[name].dim != accessor.dim:
            raise InputError(f"--since: {location} has no table {name} of dim {accessor.dim}")
    return stored
