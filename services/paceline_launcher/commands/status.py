"""`paceline status`: from the launcher's record, the summary, or Redis for services started by hand."""

import asyncio
import os
import time
from contextlib import suppress

from rich.console import Console
from rich.table import Table

from paceline.base.errors import InputError
from paceline.base.terminal import echo, printable
from paceline.base.values import Json
from paceline.bus import keys
from paceline.bus import leader_lease as lease
from paceline.bus.access import Access
from paceline.bus.membership import Membership
from paceline.checkpoint.launch_record import live_launch, members_of
from paceline.checkpoint.run_folder import RunFolder
from paceline.dashboard.overview import read_overview
from paceline.dashboard.token import link_to
from paceline.wire.messages.training import Progress

_REDIS_SECONDS = 3
_STALE_SECONDS = 30


def access_of(folder: RunFolder) -> Access | None:
    """The way to the run's Redis, if it may be running."""
    if launch := live_launch(folder):
        return launch.access()
    generation = folder.live_generation()
    if generation and os.environ.get("PACELINE_REDIS_URL"):
        return Access.from_environment(generation.job_id)
    return None


def read_status(folder: RunFolder) -> Json:
    status, overview = _read_state(folder), read_overview(folder)
    is_live = status["state"] in ("pending", "running")
    is_stale = status["state"] == "running" == overview.state and time.time() - overview.time > _STALE_SECONDS
    is_current = overview.state == status["state"] and not is_stale
    status["waiting_for"] = (
        "its coordinator, which is silent" if is_stale else overview.waiting_for if is_live else None
    )
    status["bottleneck"] = overview.bottleneck.sentence if overview.bottleneck and is_current else None
    if is_live:
        status["dashboard"] = status["dashboard"] or overview.dashboard
    return status


def _read_state(folder: RunFolder) -> Json:
    status: Json = {"state": "stopped", "step": 0, "loss": None, "dashboard": None, "members": []}
    if launch := live_launch(folder):
        return status | launch.model_dump(
            include={"state", "step", "loss", "restarts", "replicas", "members", "dashboard"}
        )
    if summary := folder.read_summary():
        return (
            status
            | {"step": summary.steps}
            | summary.model_dump(include={"state", "loss", "restarts", "error"})
        )
    status["step"] = folder.checkpoints.last_sound_step()
    access = access_of(folder)
    return status | (asyncio.run(_ask_redis(access)) if access else {})


def print_launch(folder: RunFolder) -> None:
    status = read_status(folder)
    loss = "" if status["loss"] is None else f", loss {status['loss']:.4f}"
    echo(f"{status['state']} at step {status['step']}{loss}")
    waiting = status["waiting_for"] and f"The job is waiting for {status['waiting_for']}."
    for sentence in filter(None, (status.get("error"), waiting, status.get("bottleneck"))):
        echo(sentence)
    if status["dashboard"]:
        echo(f"dashboard: {link_to(status['dashboard'], _secret_of(folder))}")
    if status["members"]:
        columns = ("service", "id", "host", "pid", "state")
        table = Table(*columns, box=None, pad_edge=False)
        for member in status["members"]:
            table.add_row(*(printable(str(member[column])) for column in columns))
        Console(markup=False, highlight=False).print(table)


def _secret_of(folder: RunFolder) -> str | None:
    with suppress(InputError):
        if launch := live_launch(folder):
            return launch.access().secret
    return os.environ.get("PACELINE_SECRET")


async def _ask_redis(access: Access) -> Json:
    membership = Membership()
    async with access.bus() as bus:
        try:
            async with asyncio.timeout(_REDIS_SECONDS):
                if not await lease.holder(bus):
                    return {}
                await membership.catch_up(bus)
                events = await bus.history(keys.EVENTS)
        except TimeoutError:
            raise InputError(
                f"Redis at {bus.connection.address} does not answer; check PACELINE_REDIS_URL"
            ) from None
    status: Json = {"state": "pending", "members": [member.model_dump() for member in members_of(membership)]}
    for line in [event.message.line for event in events if isinstance(event.message, Progress)][-1:]:
        status |= {"state": "running", "step": line["step"], "loss": line["loss"]}
    return status
