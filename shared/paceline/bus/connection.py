"""A connection to Redis that outlasts the server's restarts and failovers.

Its first call checks the server. After that only a refusal is an error, and any outage is waited out.
"""

import asyncio
import logging
import re
import ssl
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from redis import exceptions
from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import SentinelConnectionPool
from redis.backoff import NoBackoff

from paceline.base.errors import InputError
from paceline.base.tasks import cancel
from paceline.bus.pipeline import Command, Pipeline
from paceline.bus.sentinels import Sentinels
from paceline.bus.server_info import ServerInfo
from paceline.bus.url import RedisUrl

log = logging.getLogger(__name__)
T = TypeVar("T")

DEADLINE_SECONDS = 10.0
_RETRY_SECONDS = 0.1
_COMPLAIN_SECONDS = 10.0
_FOLLOW_SECONDS = 1.0
_OUTAGES = (
    *(exceptions.ConnectionError, exceptions.TimeoutError, exceptions.OutOfMemoryError, OSError),
    *(exceptions.ClusterDownError, exceptions.TryAgainError),
)
_NOT_PRIMARY = ("read only replica", "instance state changed", "Link with MASTER is down", "NOREPLICAS")
_PASSING = re.compile(r"\b(MISCONF|BUSY|CLUSTERDOWN|TRYAGAIN|LOADING|MASTERDOWN)\b")
"""A server that cannot save, runs a long script or waits for its peers. A script's error may quote these."""
_FORBIDDEN = ("ACL failure in script", "The user executing the script")

# The client's own retries and timeouts are off: they resend unseen, and swallow cancellation.
_CLIENT: dict[str, Any] = {
    "protocol": 2,
    "legacy_responses": True,
    "socket_timeout": None,
    "socket_connect_timeout": None,
    "retry": Retry(NoBackoff(), 0),
    "max_connections": 10_000,
}


class RedisConnection:
    def __init__(self, url: str) -> None:
        self.url = RedisUrl.parse(url)
        self.address = self.url.address
        """Where the server is, without credentials."""
        self.host = self.url.hosts[0] if self.url.hosts else None
        """The server or its first sentinel, unless it is on a Unix socket."""
        self.outage: str | None = None
        """Why calls are waiting, while they are."""
        self._sentinels = Sentinels(self.url, _CLIENT) if self.url.primary else None
        self._pool = _new_pool(self.url, self._sentinels)
        self.redis = Redis.from_pool(self._pool)
        self._round_trips = Pipeline(self.redis)
        self._server: ServerInfo | None = None
        self._follower: asyncio.Task[None] | None = None
        self._deadlines: set[asyncio.Timeout] = set()
        self._complained = 0.0

    async def server(self) -> ServerInfo:
        """As it was at the first call. Raises InputError if no job should use it."""
        if self._server is None:
            try:
                server = await self._persist(ServerInfo.ask)
            except exceptions.ResponseError as error:
                raise self._refused(error) from None
            if server.refusal:
                raise InputError(f"Redis at {self.address} {server.refusal}")
            if server.warning and self._server is None:
                log.warning("Redis at %s %s", self.address, server.warning)
            self._server = server
        return self._server

    async def call(self, operation: Callable[[Redis], Awaitable[T]]) -> T:
        """Run `operation`, and again for as long as Redis is away. It must be safe to repeat."""
        await self.server()
        return await self._persist(operation)

    async def run(self, *commands: Command) -> list[Any]:
        """Run commands in one round trip, as `call` does, and return their replies."""
        return await self.call(lambda _: self._round_trips.run(commands))

    async def incarnation(self) -> str:
        """Changes when another process becomes the server. That one may lack the last writes."""
        if (await self.server()).eviction is None:  # INFO is withheld, so only sentinels can tell.
            return str(getattr(self._pool, "master_address", ""))
        return str((await self.call(lambda redis: redis.info("server"))).get("run_id", ""))

    async def close(self) -> None:
        if self._follower:
            await cancel(self._follower)
        if self._sentinels:
            await self._sentinels.close()
        await self.redis.aclose()

    async def _persist(self, operation: Callable[[Redis], Awaitable[T]]) -> T:
        if isinstance(self._pool, SentinelConnectionPool) and not self._follower:
            self._follower = asyncio.create_task(self._follow_primary(self._pool))
        seconds = DEADLINE_SECONDS
        while True:
            try:
                result = await self._attempt(operation, seconds)
            except (exceptions.RedisError, OSError) as error:
                if _is_refusal(error):
                    raise self._refused(error) from None
                if any(words in str(error) for words in _NOT_PRIMARY):
                    with suppress(*_OUTAGES):  # Its name may stand for the new primary by now.
                        await self._round_trips.forget()
                        await self._pool.disconnect(inuse_connections=False)
                elif not (isinstance(error, _OUTAGES) or _PASSING.search(str(error))):
                    raise
                if isinstance(error, TimeoutError):
                    seconds *= 2  # It may be a large message on a slow link.
                self._complain(error)
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                if self.outage:
                    self.outage = None
                    log.info("reached Redis at %s", self.address)
                return result

    async def _attempt(self, operation: Callable[[Redis], Awaitable[T]], seconds: float) -> T:
        async with asyncio.timeout(seconds) as deadline:
            self._deadlines.add(deadline)
            try:
                return await operation(self.redis)
            finally:
                self._deadlines.discard(deadline)

    async def _follow_primary(self, pool: SentinelConnectionPool) -> None:
        """A primary that is frozen, or cut off from its sentinels, tells nobody that it has been replaced."""
        known = None
        while True:
            with suppress(InputError, *_OUTAGES):
                before, known = known, await pool.get_master_address()
                if before not in (None, known):
                    log.warning("Redis at %s has failed over from %s to %s", self.address, before, known)
                    for deadline in self._deadlines:
                        if not deadline.expired():
                            deadline.reschedule(0)
                    await self._round_trips.forget()
            await asyncio.sleep(_FOLLOW_SECONDS)

    def _refused(self, error: Exception) -> InputError:
        if untrusted := _untrusted(error):
            return InputError(
                f"the certificate of Redis at {self.address} is not trusted: {untrusted.verify_message}. "
                "Use a host name that it carries, and add ?ssl_ca_certs=FILE to PACELINE_REDIS_URL."
            )
        if isinstance(error, exceptions.AskError):
            return InputError(f"Redis at {self.address} is a cluster. Use a single server, or Sentinel.")
        return InputError(f"Redis at {self.address} refused us: {error} Check PACELINE_REDIS_URL.")

    def _complain(self, error: Exception) -> None:
        is_news, self.outage = not self.outage, str(error) or "no answer"
        if is_news or time.monotonic() - self._complained > _COMPLAIN_SECONDS:
            self._complained = time.monotonic()
            log.warning("waiting for Redis at %s: %s", self.address, self.outage)


def _new_pool(url: RedisUrl, sentinels: Sentinels | None) -> ConnectionPool:
    settings = {**url.settings, **_CLIENT, "socket_read_size": 1 << 20}
    if not sentinels:
        return ConnectionPool(**settings)
    for name in ("host", "port", "connection_class"):
        settings.pop(name, None)
    return SentinelConnectionPool(url.primary, sentinels, ssl=url.has_tls, **settings)


def _is_refusal(error: Exception) -> bool:
    refusals = (exceptions.AuthenticationError, exceptions.NoPermissionError, exceptions.AskError)
    is_forbidden = isinstance(error, refusals) or any(words in str(error) for words in _FORBIDDEN)
    return is_forbidden or _untrusted(error) is not None


def _untrusted(error: BaseException | None) -> ssl.SSLCertVerificationError | None:
    if error is None or isinstance(error, ssl.SSLCertVerificationError):
        return error
    return _untrusted(error.__cause__ or error.__context__)
