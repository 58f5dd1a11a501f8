"""The head's side of a job that other machines join: it publishes the job, and dismisses them at its end.

The bundle holds code. So it is signed with the job's secret, which Redis never sees, and a node runs none
that is not.
"""

import asyncio
import hmac
import secrets
from collections.abc import Iterable
from typing import NoReturn

from paceline.base.errors import InputError, JobError
from paceline.base.tasks import at_most
from paceline.bus import keys
from paceline.bus.bus import Bus
from paceline.bus.membership import Membership
from paceline.launch.nodes.job_bundle import JobBundle
from paceline.launch.nodes.join_info import SECRET, sign
from paceline.launch.service_commands import LAUNCHER
from paceline.wire.codec import decode, encode
from paceline.wire.messages.nodes import HeadState

_RENEW_SECONDS = 1.0
_LAPSE_SECONDS = 15
_DISMISSAL_SECONDS = 10.0


class JoinedNodes:
    def __init__(self, bus: Bus, bundle: JobBundle, secret: str) -> None:
        self._bus = bus
        self._state = HeadState(launch=secrets.token_hex(8), state="running")
        text = bundle.dump().encode()
        self._signed = sign(secret, self._state.launch, text).encode() + b"\n" + text
        self._patience = bundle.job.launch.patience_seconds
        self._absent_since: dict[str, float] = {}

    def note_absent(self, services: Iterable[str], now: float) -> JobError | None:
        """A scheduler that gives up on a service tells no node, and the others would hold their machines."""
        self._absent_since = {name: self._absent_since.get(name, now) for name in services}
        for name, since in self._absent_since.items():
            if now - since > self._patience:
                return JobError(
                    f"the job has had no {name} for {self._patience} s. The scheduler's status and logs "
                    "say why; if it only waits for a machine, raise launch.patience_seconds."
                )
        return None

    async def publish(self) -> NoReturn:
        """Over and over, since Redis may lose everything."""
        key, run = self._bus.key(keys.BUNDLE), self._bus.connection.run
        is_there = False
        while True:
            if not is_there:
                await run(("SET", key, self._signed, "EX", keys.TTL_SECONDS))
            await self._publish_state()
            await asyncio.sleep(_RENEW_SECONDS)
            (is_there,) = await run(("EXPIRE", key, keys.TTL_SECONDS))

    async def dismiss(self, state: str, error: str | None, membership: Membership) -> None:
        """Returns when the nodes have sent their last log lines and have gone."""
        self._state = self._state.model_copy(update={"state": state, "error": error})
        async with at_most(_DISMISSAL_SECONDS):
            await self._publish_state()
            await asyncio.sleep(_RENEW_SECONDS)  # For a node that has only just come.
            while any(beat.member != LAUNCHER and beat.ready for beat in membership.live(LAUNCHER)):
                await membership.changed(_RENEW_SECONDS)

    async def _publish_state(self) -> None:
        key = self._bus.key(keys.HEAD)
        await self._bus.connection.run(("SET", key, encode(self._state), "EX", _LAPSE_SECONDS))


async def read_head(bus: Bus) -> HeadState | None:
    (raw,) = await bus.connection.run(("GET", bus.key(keys.HEAD)))
    return state if raw and isinstance(state := decode(raw), HeadState) else None


async def read_bundle(bus: Bus, head: HeadState, secret: str) -> JobBundle:
    while True:
        raw, state = await bus.connection.run(("GET", bus.key(keys.BUNDLE)), ("GET", bus.key(keys.HEAD)))
        if raw and state == encode(head):
            break
        await asyncio.sleep(_RENEW_SECONDS)
    signature, _, text = raw.partition(b"\n")
    if not hmac.compare_digest(signature, sign(secret, head.launch, text).encode()):
        raise InputError(f"the job on Redis is not signed with this {SECRET}; give both machines the same")
    return JobBundle.load(text.decode())
