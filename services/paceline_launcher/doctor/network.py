"""Checks of Redis, and of direct connections."""

import asyncio
import secrets
import time
from contextlib import closing, suppress

from paceline.base.address import Address
from paceline.base.errors import InputError, MessageError
from paceline.base.tasks import first, together
from paceline.bus import leader_lease as lease
from paceline.bus.access import Access
from paceline.bus.bus import Bus
from paceline.bus.membership import Membership
from paceline.bus.queue import WorkQueue
from paceline.channel.connection import Connection
from paceline.channel.handshake import authenticate_caller, authenticate_to_listener
from paceline.channel.listening_socket import listen
from paceline.channel.tls import listener_identity
from paceline.launch.redis_binary import check_server
from paceline.wire.messages.calls import AskSeat, SeatHeld
from paceline.wire.messages.members import Stop
from paceline.wire.messages.shards import Endpoint
from paceline_launcher.doctor.result import CheckResult

_ANSWER_SECONDS = 5.0


async def check_redis(access: Access | None, *, is_local: bool) -> CheckResult:
    if not access:
        if is_local:
            check_server()
        return CheckResult("ok", "PACELINE_REDIS_URL is not set, so each job starts a server of its own")
    async with Bus(access.redis_url, f"doctor-{secrets.token_hex(4)}") as bus:
        connection = bus.connection
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                server, seconds = await connection.server(), await _try_job_commands(bus)
        except TimeoutError:
            raise InputError(
                f"cannot use {connection.address}: {connection.outage or 'no answer'}\n"
                "Start it, or correct PACELINE_REDIS_URL. "
                "It must name the primary, by rediss:// if that has TLS."
            ) from None
    found = f"{server.name} {server.version} at {connection.address}"
    if server.warning:
        return CheckResult("warning", f"{found} {server.warning}")
    return CheckResult(
        "ok", f"{found}{', with TLS' if connection.url.has_tls else ''}, {seconds * 1000:.1f} ms away"
    )


async def _try_job_commands(bus: Bus) -> float:
    """Does the kinds of things that a job does, which an ACL may forbid. Returns the time of a round trip."""
    await bus.identity()
    await lease.take(bus, "doctor")
    await (queue := WorkQueue(bus, "work", 1)).put(Stop())
    async with queue.take("doctor"):
        began = time.perf_counter()
        await bus.entry_id()
        seconds = time.perf_counter() - began
    await bus.sweep()
    return seconds


async def check_connections() -> CheckResult:
    """One to this process itself, which tries the certificates too."""
    tls = listener_identity()
    with listen(Address("127.0.0.1"), None) as listening:
        own = Endpoint(member="this machine", address=str(Address(*listening.getsockname())), token="")

        async def answer() -> None:
            accepted, _ = await asyncio.get_running_loop().sock_accept(listening)
            with closing(Connection(accepted)) as connection, suppress(MessageError, OSError):
                await authenticate_caller(connection, own, None, tls)
            await asyncio.Future()

        problem = await first(_call(own, None), answer())
    if problem:
        return CheckResult(
            "failed", f"loopback does not work: {problem}. Bring the interface up, and let it pass."
        )
    host = Address("0.0.0.0").advertised(None).host
    reach = "it has no other IPv4 address" if host == "127.0.0.1" else f"this machine is {host}"
    return CheckResult("ok", f"they work on loopback, {'with' if tls else 'without'} TLS; {reach}")


async def check_shards(access: Access) -> CheckResult:
    async with access.bus() as bus:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                await (membership := Membership()).catch_up(bus)
                members = membership.working("params")
                answers = await together(*(bus.request(member, AskSeat(), SeatHeld) for member in members))
        except (TimeoutError, InputError):
            return CheckResult("warning", "they do not say where they are. Mend Redis, or see their logs.")
    if not answers:
        return CheckResult("ok", f"job {access.job_id!r} has none running; name another with --job-id")
    problems = await together(*(_call(answer.endpoint, access.secret) for answer in answers))
    if not any(problems):
        return CheckResult("ok", f"reached {', '.join(answer.endpoint.address for answer in answers)}")
    advice = (
        "Start each with --listen 0.0.0.0:PORT, open that port, and behind NAT add --advertise HOST:PORT. "
        'Until then parameters take Redis, which is slower, and transport = "tcp" cannot work.'
    )
    return CheckResult("warning", "\n".join([*filter(None, problems), advice]))


async def _call(peer: Endpoint, secret: str | None) -> str | None:
    """What kept it from an answer. A wrong secret or certificate is raised."""
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            with closing(await Connection.open(Address.parse(peer.address))) as connection:
                await authenticate_to_listener(connection, peer, secret)
    except (OSError, MessageError) as error:
        return f"cannot reach {peer.member} at {peer.address} ({str(error) or 'no answer'})"
    return None
