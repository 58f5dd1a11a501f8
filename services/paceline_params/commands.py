"""The subcommands that act on running shards, each through a `ParamClient`."""

import json as jsonlib
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Literal

from cyclopts import Parameter

from paceline.base.errors import InputError
from paceline.base.terminal import echo
from paceline.service.command import Overwrite

if TYPE_CHECKING:
    from paceline.client.params.client import ParamClient


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Target:
    job: str | None = None
    """A running job's file or run folder. Without it, the shards are those on PACELINE_REDIS_URL."""
    job_id: str | None = None
    """The id that the shards were started with."""
    transport: Literal["auto", "tcp", "bus"] = "auto"
    timeout: float = 10.0
    """Seconds to wait for the shards to be found."""

    def connect(self) -> "ParamClient":
        from paceline.client.params.client import ParamClient
        from paceline.client.params.url import access_at, access_of_job, url_of

        if self.job:
            access = access_of_job(self.job)
        elif url := os.environ.get("PACELINE_REDIS_URL"):
            access = access_at(url)
        else:
            raise InputError("set PACELINE_REDIS_URL to the shards' Redis, or name a running job with --job")
        url = url_of(replace(access, job_id=self.job_id or access.job_id))
        return ParamClient(url, transport=self.transport, connect_timeout=self.timeout)

    @contextmanager
    def connect_past_restarts(self, table: str | None) -> "Iterator[ParamClient]":
        """Print a warning for each restart that the table, or any table, has been through, and go on."""
        from paceline.client.params.errors import ShardRestarted

        with self.connect() as client:
            while isinstance(error := (asked := client.stat(table)).exception(), ShardRestarted):
                echo(f"warning: {error}", file=sys.stderr)
            asked.result()
            yield client


_DEFAULTS = Target()


def stat(table: str | None = None, /, *, json: bool = False, target: Target = _DEFAULTS) -> None:
    """Print the size of one table, or of all."""
    with target.connect_past_restarts(table) as client:
        stats = {table: client.stat(table).result()} if table else client.stat().result()
    if json:
        echo(jsonlib.dumps({name: asdict(each) for name, each in stats.items()}))
        return
    header = ("table", "kind", "rows", "bytes", "candidates", "evicted", "checkpoint")
    rows = []
    for name, each in stats.items():
        checkpoint = each.lost or " ".join(each.checkpoint) or "none"
        rows.append((name, each.kind, each.rows, each.bytes, each.candidates, each.evicted, checkpoint))
    _print_table(header, rows)


def save(
    folder: str,
    /,
    *,
    table: str | None = None,
    mode: Literal["checkpoint", "base", "delta"] = "checkpoint",
    threshold: float = 0.0,
    overwrite: Overwrite = False,
    target: Target = _DEFAULTS,
) -> None:
    """Have the shards write their tables into a folder that they all reach.

    Args:
        table: By default, all.
        mode: Everything; the weights for serving; or what has changed since the last base or delta.
        threshold: The least score of a row in a base or a delta.
    """
    with target.connect_past_restarts(table) as client:
        echo(client.save(folder, table, mode, threshold=threshold, overwrite=overwrite).result())


def load(*folders: str, table: str | None = None, target: Target = _DEFAULTS) -> None:
    """Replace tables with a checkpoint, or with a base and its deltas in order.

    Args:
        table: By default, all that were saved.
    """
    with target.connect() as client:
        client.load(folders, table).result()
    echo(f"loaded {table or 'every table'} from {', '.join(folders)}")


def shrink(
    table: str | None = None, /, *, threshold: float | None = None, target: Target = _DEFAULTS
) -> None:
    """Decay the counts of one sparse table or of all, and remove the rows that score too low.

    Args:
        threshold: By default, the table's shrink_threshold.
    """
    with target.connect_past_restarts(table) as client:
        echo(f"removed {client.shrink(table, threshold).result():,} rows")


def clear(table: str | None = None, /, *, all: bool = False, target: Target = _DEFAULTS) -> None:
    """Empty one table or, with --all, every one."""
    if bool(table) == all:
        raise InputError("name a table, or give --all")
    with target.connect() as client:
        client.clear(table).result()
    echo(f"cleared {table or 'every table'}")


def export(table: str, file: str, /, *, overwrite: Overwrite = False, target: Target = _DEFAULTS) -> None:
    """Write a table to a .parquet or .safetensors file on this machine."""
    from paceline.storage.outputs import check_can_write

    check_can_write(file, overwrite=overwrite)
    with target.connect_past_restarts(table) as client:
        echo(f"wrote {client.export_table(table, file).result():,} rows to {file}")


def profile(*, seconds: float = 10.0, json: bool = False, target: Target = _DEFAULTS) -> None:
    """Watch the shards for a while, and print their time by operation and table."""
    if not 0 <= seconds <= 86400:
        raise InputError(f"--seconds is from 0 to 86400, not {seconds}")
    with target.connect() as client:
        client.start_profiler().result()
        time.sleep(seconds)
        timings = client.stop_profiler().result()
    if json:
        echo(jsonlib.dumps([each.model_dump() for each in timings]))
        return
    rows = []
    for each in timings:
        milliseconds = (1e3 * each.seconds / each.calls, 1e3 * each.longest)
        rows.append((each.operation, each.table or "all", each.calls, each.seconds, *milliseconds))
    _print_table(("operation", "table", "calls", "seconds", "mean ms", "longest ms"), rows)


def _print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [
        header,
        *([format(cell, {int: ",", float: ",.3f"}.get(type(cell), "")) for cell in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        echo("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
