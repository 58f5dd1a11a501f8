"""`paceline export --tables`: a checkpoint's sparse tables, whole or as a delta. It needs no torch."""

from collections.abc import Iterator
from functools import partial

import orjson

from paceline.base.digest import digest
from paceline.base.errors import InputError
from paceline.base.terminal import echo
from paceline.checkpoint.best_step import BestStep
from paceline.checkpoint.reading import reading_checkpoint
from paceline.checkpoint.run_folder import RunFolder, open_run
from paceline.config.job import Job
from paceline.service.resume import resume
from paceline.storage.folder import open_folder
from paceline.storage.outputs import Contents, explain_write_errors, first_conflict, sha256_of, write_files
from paceline.tables.sparse.export_file import StoredTable, table_contents, table_file
from paceline.wire.messages.model import Stored


def export_tables(
    location: str,
    to: str | None,
    step: int | None,
    since: str | None,
    overwrite: bool,
    *,
    values: bool = False,
) -> None:
    run = open_run(location)
    with reading_checkpoint(run, _best_step(run) if step is None else step) as (manifest, stored):
        if not stored.accessors:
            raise InputError(f"the model of {location} has no sparse table")
        files, base = _deltas(stored, since) if since else (_whole(stored), "")
        files |= _values(run, stored) if values else {}
        folder = open_folder(
            to or run.files.url(f"exports/{'delta' if since else 'step'}-{manifest.position.step}")
        )
        with explain_write_errors(folder.location):
            if since and not to and first_conflict(folder, files):
                folder = open_folder(f"{folder.location}-since-{base}")
            write_files(folder, files, overwrite=overwrite)
    for name in files:
        echo(folder.url(name))


def _best_step(run: RunFolder) -> int | None:
    """That of the run's model/, under `train.keep_best`."""
    return BestStep.of(run, job.train).step if isinstance(job := run.read_any_job(), Job) else None


def _whole(stored: Stored) -> dict[str, Contents]:
    return {table_file(name): partial(table_contents, StoredTable(stored, name)) for name in stored.accessors}


def _values(run: RunFolder, stored: Stored) -> dict[str, Contents]:
    """A line for each row of the whole table, in its order. A key that the data does not have gets nulls."""
    from paceline.data.table.key_values import key_values

    job, pins = run.require_job(), run.read_pins()
    if not pins or job.data.kind != "table":
        raise InputError("--values is for a run on table data")
    known = key_values(job.data, resume(job, run, pins)[1].listings["train"])

    def lines(name: str) -> Iterator[bytes]:
        for key in (key for part in StoredTable(stored, name).partitions() for key in part["keys"].tolist()):
            column, value = known.get(key, (None, None))
            yield orjson.dumps({"key": key, "column": column, "value": value}) + b"\n"

    return {f"tables/{name}.values.jsonl": partial(lines, name) for name in stored.accessors}


def _deltas(later: Stored, location: str) -> tuple[dict[str, Contents], str]:
    """With a name for their base. Each has the SHA-256 of the whole files that it leads from and to."""
    run = open_run(location)
    manifest, earlier = run.checkpoints.open(run.choose_checkpoint(_best_step(run)))
    files: dict[str, Contents] = {}
    bases = []
    for name, accessor in later.accessors.items():
        if name not in earlier.accessors or earlier.accessors[name].dim != accessor.dim:
            raise InputError(f"--since: {location} has no table {name} of dim {accessor.dim}")
        table, base = StoredTable(later, name), StoredTable(earlier, name)
        bases.append(sha256_of(table_contents(base)))
        files[table_file(name)] = partial(
            table_contents,
            table,
            base,
            base_run=run.files.location.rpartition("/")[2],
            base_step=str(manifest.position.step),
            base_sha256=bases[-1],
            sha256=sha256_of(table_contents(table)),
        )
    return files, digest(bases)[:8]
