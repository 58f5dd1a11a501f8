"""`paceline verify`: makes a run's steps again, and compares the bits."""

import hashlib
from typing import Annotated

from cyclopts import Parameter

from paceline.base.errors import InputError
from paceline.base.terminal import echo
from paceline.checkpoint.reading import reading_checkpoint
from paceline.checkpoint.run_folder import RunFolder
from paceline.checkpoint.shard_file import CheckpointReader
from paceline.checkpoint.weights_file import weights_contents
from paceline.launch.rerun import PastRun, first_difference, rerun_steps
from paceline.tables.sparse.export_file import StoredTable, table_contents


def verify(
    run: str,
    /,
    *urls: str,
    from_: Annotated[int | None, Parameter(name="--from")] = None,
    to: int | None = None,
    all: bool = False,
) -> int:
    """
    Args:
        urls: Those of its URLs that hold a secret, as in data.path=URL.
        from_: The first step to compare. By default, the one after the last checkpoint before --to.
        to: The last step. By default, that of the newest checkpoint.
        all: Start from the seed, or from where the run was forked.
    """
    past = PastRun.open(run, urls)
    saved = [each.step for each in past.folder.checkpoints.committed()]
    last = next(iter(saved), len(past.lines)) if to is None else to
    if not 1 <= (1 if from_ is None else from_) <= last <= len(past.lines):
        raise InputError(f"choose steps from 1 to {len(past.lines)}, which {run} has made")
    parent = past.folder.read_parent()
    start = past.checkpoint_before((parent.step if parent else 0) if all else (from_ or last) - 1)
    first = start.step + 1 if start else 1
    if last not in saved and not past.compared_in(past.lines[last - 1]):
        raise InputError(
            f"the script logs no loss, so only weights can be compared; set --to to one of {saved}"
        )
    with rerun_steps(past, start, last) as folder:
        if difference := first_difference(past, folder, range(first, last + 1)):
            echo(difference)
            return 1
        if last in saved and _weights_digest(folder, last) != _weights_digest(past.folder, last):
            echo(f"step {last} differs: its checkpoint has other weights, though every step's figures agree")
            return 1
    compared = "figures and weights" if last in saved else "figures"
    echo(f"steps {first} to {last} agree, bit for bit, in their {compared}")
    return 0


def _weights_digest(folder: RunFolder, step: int) -> str:
    digest = hashlib.sha256()
    with reading_checkpoint(folder, step) as (manifest, stored):
        tables = (table_contents(StoredTable(stored, name)) for name in sorted(stored.accessors))
        for contents in (weights_contents(manifest.tensors, CheckpointReader(stored)), *tables):
            for data in contents:
                digest.update(data)
    return digest.hexdigest()
