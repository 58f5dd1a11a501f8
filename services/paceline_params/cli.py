"""The `paceline-params` command."""

from importlib import import_module
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from paceline.base.errors import InputError
from paceline.service.command import new_app, run_app
from paceline.service.garbage_collection import begin_imports
from paceline.service.options import ServeOptions
from paceline.service.service import serve
from paceline.storage.urls import is_url
from paceline_params import commands

app = new_app("paceline-params", "Holds one shard of the parameters, and applies the optimizer.")

for name in ("stat", "save", "load", "shrink", "clear", "export", "profile"):
    app.command(getattr(commands, name))


@app.command(name="serve")
def serve_command(
    job: Path | None = None,
    /,
    *,
    shard: int | None = None,
    shards: int | None = None,
    rule: tuple[str, ...] = (),
    saves: str | None = None,
    state: str | None = None,
    copies: int = 1,
    journal: Annotated[bool, Parameter(negative="--no-journal")] = True,
    options: ServeOptions | None = None,
) -> None:
    """Join a job, whose coordinator says what to hold. With --shard and --shards, serve ParamClients instead.

    Parameters
    ----------
    job
        Only for joining a run that `paceline run` started on this machine, or for its own rules or optimizer.
    shard
        Which shard to be, from 0, with no job.
    shards
        How many there are.
    rule
        A user's rule that tables may name, as my_file.py:MyRule. It may be repeated.
    saves
        The folder or URL within which clients may save and load. By default, the working folder.
    state
        The folder or URL where it leaves its tables on SIGTERM, and finds them again. By default, --saves.
    copies
        With more than 1, a process that finds its shard taken follows the journal, ready to take over.
    journal
        With a local --saves or --state, write each change there before answering, so that a kill loses none.
    """
    from paceline.config.load import load_shard_job
    from paceline.config.table import PARTITIONS
    from paceline.tables.sparse.update_rule import Rules
    from paceline.wire.messages.shards import ShardSlot

    def load_rules() -> Rules:
        if not job:
            return Rules(rule)
        from paceline.tables.dense.optimizers import allow_own_classes

        allow_own_classes((settings := load_shard_job(job)).optimizer_files)
        return Rules([*rule, *settings.rule_files])

    options = options or ServeOptions()
    if (shard, shards) == (None, None):
        if saves or state or copies != 1:
            raise InputError("--saves, --state and --copies go with --shard and --shards; a job has its file")
        begin_imports()
        from paceline.launch.supervision.standby import wait_if_standby

        wait_if_standby(_prepare_job_shard)
        from paceline_params.job.service import main as serve_job

        serve("params", options, job, lambda own: serve_job(own, load_rules()))
    if job:
        raise InputError("a job's coordinator assigns its shards; leave out --shard and --shards, or the job")
    if shard is None or shards is None or not 0 <= shard < shards <= PARTITIONS:
        raise InputError(f"give --shards, from 1 to {PARTITIONS}, and --shard, from 0 to one less than that")
    from paceline_params.standalone.service import main as serve_clients

    keeps_journal = journal and bool(folder := state or saves) and not is_url(str(folder))
    if copies > 1 and not keeps_journal:
        raise InputError("--copies needs a journal, in a folder that all copies reach; give --state FOLDER")
    slot = ShardSlot(index=shard, count=shards)
    serve(
        "params",
        options,
        None,
        lambda own: serve_clients(
            own, slot, load_rules(), saves, state, keeps_journal=keeps_journal, copies=copies
        ),
    )


def _prepare_job_shard() -> None:
    from paceline_params.job.shard_thread import warm_up

    import_module("paceline_params.job.service")
    warm_up()


def main() -> None:
    run_app(app)
