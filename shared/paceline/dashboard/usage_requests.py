"""Asks a job's members what they have been doing."""

from contextlib import suppress

from paceline.base.errors import PacelineError
from paceline.base.tasks import at_most, together
from paceline.bus.bus import Bus
from paceline.bus.membership import MemberGone, Membership
from paceline.config.launch import SERVICES
from paceline.wire.messages.members import AskUsage, Heartbeat, Usage


async def ask_members(
    bus: Bus, membership: Membership, ask: AskUsage, seconds: float
) -> list[tuple[Heartbeat, Usage]]:
    """A member that leaves, answers too late or answers with an error is left out."""
    members = [beat for beat in membership.live() if beat.service in SERVICES]
    answers: dict[str, Usage] = {}

    async def ask_one(member: str) -> None:
        with suppress(PacelineError, MemberGone):
            request = bus.request(member, ask, Usage, resend=2 * seconds)
            answers[member] = await membership.while_live(member, request)

    async with at_most(seconds):
        await together(*(ask_one(beat.member) for beat in members))
    return [(beat, answers[beat.member]) for beat in members if beat.member in answers]
