"""`paceline trace`: from the members of a running job, or from the spans that a run left when it ended."""

import asyncio
import json
from pathlib import Path

from paceline.base.errors import InputError, JobError
from paceline.base.tasks import at_most
from paceline.base.terminal import echo
from paceline.bus import keys
from paceline.bus.access import Access
from paceline.bus.membership import Membership
from paceline.checkpoint.run_folder import SPANS, open_run
from paceline.dashboard.trace import MOST_STEPS, StepEnd, Timeline, gather_timeline, to_chrome
from paceline.launch.local_run import access_of
from paceline.service.command import Overwrite
from paceline.storage.outputs import write_file
from paceline.wire.messages.training import Progress

_ANSWER_SECONDS = 5.0


def trace(
    run: str, /, *, steps: int = 5, to: Path = Path("trace.json"), overwrite: Overwrite = False
) -> None:
    """
    Args:
        steps: How many, up to 50.
        to: The file to write.
    """
    if not 1 <= steps <= MOST_STEPS:
        raise InputError(f"--steps takes 1 to {MOST_STEPS}, not {steps}")
    folder = open_run(run)
    access = access_of(folder)
    timeline = asyncio.run(_ask_job(access, steps)) if access else folder.read(Timeline, SPANS)
    if timeline is None:
        raise InputError(
            f"{run} has no steps to trace. A run needs two, and leaves their spans when it ends; "
            "for one that is running elsewhere, set PACELINE_REDIS_URL."
        )
    write_file(str(to), json.dumps(to_chrome(timeline, steps)).encode(), overwrite=overwrite)
    shown = timeline.ends[1:][-steps:]
    echo(
        f"wrote steps {shown[0].step} to {shown[-1].step} of {len(timeline.tracks)} members to {to}; "
        "open it in Perfetto or chrome://tracing"
    )


async def _ask_job(access: Access, steps: int) -> Timeline | None:
    membership = Membership()
    async with access.bus() as bus, at_most(2 * _ANSWER_SECONDS):
        await membership.catch_up(bus)
        ends: list[StepEnd] = []
        for event in await bus.history(keys.EVENTS):
            if isinstance(event.message, Progress) and (end := StepEnd.of(event.message.line, event.id)):
                ends = [*ends[-steps:], end] if ends and ends[-1].step < end.step else [end]
        return await gather_timeline(bus, membership, ends, _ANSWER_SECONDS) if len(ends) > 1 else None
    raise JobError(f"Redis at {bus.connection.address} does not answer; try again")
