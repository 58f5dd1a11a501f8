"""The `paceline-params` command."""

from pathlib import Path

from paceline.base.errors import InputError
from paceline.service.command import new_app, run_app
from paceline.service.options import ServeOptions
from paceline.service.service import serve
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
        if saves or state:
            raise InputError("--saves and --state go with --shard and --shards; a job has its run folder")
        from paceline_params.job.service import main as serve_job

        serve("params", options, job, lambda own: serve_job(own, load_rules()))
    if job:
        raise InputError("a job's coordinator assigns its shards; leave out --shard and --shards, or the job")
    if shard is None or shards is None or not 0 <= shard < shards <= PARTITIONS:
        raise InputError(f"give --shards, from 1 to {PARTITIONS}, and --shard, from 0 to one less than that")
    from paceline_params.standalone.service import main as serve_clients

    slot = ShardSlot(index=shard, count=shards)
    serve("params", options, None, lambda own: serve_clients(own, slot, load_rules(), saves, state))


def main() -> None:
    run_app(app)
