"""A table from the shards into a file on the caller's machine, a partition at a time."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from paceline.base.errors import InputError, JobError
from paceline.client.params import dense
from paceline.client.params.catalog import Table
from paceline.client.params.session import Session
from paceline.client.params.shard_group import ShardCall
from paceline.config.table import PARTITIONS
from paceline.storage.folder import open_folder
from paceline.tables.sparse.export_file import TABLE_FORMAT, Columns, safetensors_contents
from paceline.tables.sparse.stored_format import served_dtype
from paceline.wire.messages.table_calls import Counted, ReadPartition

_DENSE_ELEMENTS = 1 << 22


async def export(session: Session, name: str, path: str) -> int:
    """Returns how many rows it wrote."""
    folder, _, file_name = path.rpartition("/")
    write = {".parquet": _write_parquet, ".safetensors": _write_safetensors}.get(Path(file_name).suffix)
    if write is None:
        raise InputError(f"an export's name ends in .parquet or .safetensors, unlike {path}")
    table = await session.catalog.open(name)
    try:
        with open_folder(folder or "/").writer(file_name) as file:
            return await write(file, (_sparse_parts if table.is_sparse else _dense_parts)(session, table))
    except OSError as error:
        raise JobError(f"cannot write {path}: {error}") from None


async def _sparse_parts(session: Session, table: Table) -> AsyncIterator[Columns]:
    for partition in range(PARTITIONS):
        call = ShardCall(ReadPartition(table=table.name, partition=partition))
        ((_, data),) = await session.shards.send({partition % session.shards.count: call}, Counted)
        rows = np.frombuffer(data, served_dtype(table.sparse.dim))
        values = {name: rows[name] for name in ("weights", "shows", "clicks")}
        yield {"keys": rows["key"].view(np.int64), **values}


async def _dense_parts(session: Session, table: Table) -> AsyncIterator[Columns]:
    size = table.dense.size
    for start in range(0, size, _DENSE_ELEMENTS):
        weights = np.empty(min(_DENSE_ELEMENTS, size - start), np.float32)
        await dense.read(session, table.name, size, start, [weights])
        yield {"weights": weights}


async def _write_parquet(file: BinaryIO, parts: AsyncIterator[Columns]) -> int:
    import pyarrow
    from pyarrow import parquet

    def to_batch(columns: Columns) -> Any:
        arrays = {name: pyarrow.array(column.ravel()) for name, column in columns.items()}
        if columns["weights"].ndim == 2:
            arrays["weights"] = pyarrow.FixedSizeListArray.from_arrays(
                arrays["weights"], columns["weights"].shape[1]
            )
        return pyarrow.record_batch(arrays, metadata={"paceline_table": TABLE_FORMAT})

    batch, rows = to_batch(await anext(parts)), 0
    with parquet.ParquetWriter(file, batch.schema, use_dictionary=False) as writer:
        while batch is not None:
            if batch.num_rows:
                await _off_the_loop(writer.write_batch, batch)
            rows += batch.num_rows
            batch = to_batch(columns) if (columns := await anext(parts, None)) else None
    return rows


async def _write_safetensors(file: BinaryIO, parts: AsyncIterator[Columns]) -> int:
    """The file takes several passes, and the table may change between two. So its parts wait on disk."""
    with tempfile.TemporaryFile() as spool:
        rows = []
        async for columns in parts:
            names = [name for name in ("keys", "weights") if name in columns]
            for name in names:
                await _off_the_loop(np.save, spool, np.ascontiguousarray(columns[name]))
            rows.append(len(columns["weights"]))

        def read_spool() -> Iterator[Columns]:
            spool.seek(0)
            return ({name: np.load(spool) for name in names} for _ in rows)

        await _off_the_loop(file.writelines, safetensors_contents(read_spool))
    return sum(rows)


async def _off_the_loop(work: Callable[..., object], *arguments: object) -> None:
    try:
        done = asyncio.get_running_loop().run_in_executor(None, work, *arguments)
    except RuntimeError:  # The process is ending, and `close` waits for this export with no threads left.
        work(*arguments)
    else:
        await done
