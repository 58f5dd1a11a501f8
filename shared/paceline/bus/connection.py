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
from typing import Any, NoReturn, TypeVar

from redis import exceptions
from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import SentinelConnectionPool
from redis.backoff import NoBackoff
from tenacity import AsyncRetrying

from paceline.base.errors import InputError
from paceline.base.retries import retry_policy
from paceline.base.tasks import cancel
from paceline.bus.pipeline import Command, Pipeline
from paceline.bus.redis_sentinel import Sentinels
from paceline.bus.server_info import ServerInfo
from paceline.bus.url import RedisUrl

log = logging.getLogger(__name__)
T = TypeVar("T")

DEADLINE_SECONDS = 10.0
_WARN_EVERY_SECONDS = 10.0
_FAILOVER_POLL_SECONDS = 1.0
_OUTAGES = (
    *(exceptions.ConnectionError, exceptions.TimeoutError, exceptions.OutOfMemoryError, OSError),
    *(exceptions.ClusterDownError, exceptions.TryAgainError),
)
_NOT_PRIMARY = ("read only replica", "instance state changed", "Link with MASTER is down", "NOREPLICAS")
_TRANSIENT = re.compile(r"\b(MISCONF|BUSY|CLUSTERDOWN|TRYAGAIN|LOADING|MASTERDOWN)\b")
"""A server that cannot save, runs a long script or waits for its peers. A script's error may quote these."""
_FORBIDDEN = ("ACL failure in script", "The user executing the script")

# The client's own retries and timeouts are off: they resend unseen, and swallow cancellation.
_CLIENT_SETTINGS: dict[str, Any] = {
    "protocol": 2,
    "legacy_responses": True,
    "socket_timeout": None,
    "socket_connect_timeout": None,
    "retry": Retry(NoBackoff(), 0),
    "max_connections": 10_000,
}


class _Outage(Exception):
    """A call failed because Redis is away for now."""


class RedisConnection:
    def __init__(self, url: str) -> None:
        self.url = RedisUrl.parse(url)
        self.address = self.url.address
        """Where the server is, without credentials."""
        self.host = self.url.hosts[0] if self.url.hosts else None
        """The server or its first sentinel, unless it is on a Unix socket."""
        self.outage: str | None = None
        """Why calls are waiting, while they are."""
        self._sentinels = Sentinels(self.url, _CLIENT_SETTINGS) if self.url.primary else None
        self._pool = _new_pool(self.url, self._sentinels)
        self.redis = Redis.from_pool(self._pool)
        self._pipeline = Pipeline(self.redis)
        self._server: ServerInfo | None = None
        self._failover_watch: asyncio.Task[None] | None = None
        self._deadlines: set[asyncio.Timeout] = set()
        self._warned_at = 0.0

    async def server(self) -> ServerInfo:
        """As it was at the first call. Raises InputError if no job should use it."""
        if self._server is None:
            try:
                server = await self._with_retries(ServerInfo.ask)
            except exceptions.ResponseError as error:
                raise self._explain_refusal(error) from None
            if server.refusal:
                raise InputError(f"Redis at {self.address} {server.refusal}")
            if server.warning and self._server is None:
                log.warning("Redis at %s %s", self.address, server.warning)
            self._server = server
        return self._server

    async def call(self, operation: Callable[[Redis], Awaitable[T]]) -> T:
        """Run `operation`, and again for as long as Redis is away. It must be safe to repeat."""
        await self.server()
        return await self._with_retries(operation)

    async def run(self, *commands: Command) -> list[Any]:
        """Run commands in one round trip, as `call` does, and return their replies."""
        return await self.call(lambda _: self._pipeline.run(commands))

    async def incarnation(self) -> str:
        """Changes when another process becomes the server. That one may lack the last writes."""
        if (await self.server()).eviction is None:  # INFO is withheld, so only sentinels can tell.
            return str(getattr(self._pool, "master_address", ""))
        return str((await self.call(lambda redis: redis.info("server"))).get("run_id", ""))

    async def close(self) -> None:
        if self._failover_watch:
            await cancel(self._failover_watch)
        if self._sentinels:
            await self._sentinels.aclose()
        await self.redis.aclose()

    async def _with_retries(self, operation: Callable[[Redis], Awaitable[T]]) -> T:
        if isinstance(self._pool, SentinelConnectionPool) and not self._failover_watch:
            self._failover_watch = asyncio.create_task(self._watch_for_failover(self._pool))
        seconds = DEADLINE_SECONDS

        async def attempt() -> T:
            nonlocal seconds
            try:
                async with asyncio.timeout(seconds) as deadline:
                    self._deadlines.add(deadline)
                    try:
                        result = await operation(self.redis)
                    finally:
                        self._deadlines.discard(deadline)
            except (exceptions.RedisError, OSError) as error:
                if isinstance(error, TimeoutError):
                    seconds *= 2  # It may be a large message on a slow link.
                await self._handle_failure(error)
            if self.outage:
                self.outage = None
                log.info("reached Redis at %s", self.address)
            return result

        with suppress(_Outage):  # Nearly every call ends here, and is spared tenacity's bookkeeping.
            return await attempt()
        return await AsyncRetrying(**retry_policy(_Outage, first_pause=0.05, longest_pause=0.1))(attempt)

    async def _handle_failure(self, error: Exception) -> NoReturn:
        """Raises `_Outage` if trying again may help."""
        if _is_refusal(error):
            raise self._explain_refusal(error) from None
        if any(words in str(error) for words in _NOT_PRIMARY):
            with suppress(*_OUTAGES):  # Its name may stand for the new primary by now.
                await self._pipeline.close_idle()
                await self._pool.disconnect(inuse_connections=False)
        elif not (isinstance(error, _OUTAGES) or _TRANSIENT.search(str(error))):
            raise error
        is_new, self.outage = not self.outage, str(error) or "no answer"
        if is_new or time.monotonic() - self._warned_at > _WARN_EVERY_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("waiting for Redis at %s: %s", self.address, self.outage)
        raise _Outage

    async def _watch_for_failover(self, pool: SentinelConnectionPool) -> None:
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
                    await self._pipeline.close_idle()
            await asyncio.sleep(_FAILOVER_POLL_SECONDS)

    def _explain_refusal(self, error: Exception) -> InputError:
        if untrusted := _certificate_error(error):
            return InputError(
                f"the certificate of Redis at {self.address} is not trusted: {untrusted.verify_message}. "
                "Use a host name that it carries, and add ?ssl_ca_certs=FILE to PACELINE_REDIS_URL."
            )
        if isinstance(error, exceptions.AskError):
            return InputError(f"Redis at {self.address} is a cluster. Use a single server, or Sentinel.")
        return InputError(f"Redis at {self.address} refused us: {error} Check PACELINE_REDIS_URL.")


def _new_pool(url: RedisUrl, sentinels: Sentinels | None) -> ConnectionPool:
    settings = {**url.settings, **_CLIENT_SETTINGS, "socket_read_size": 1 << 20}
    if not sentinels:
        return ConnectionPool(**settings)
    for name in ("host", "port", "connection_class"):
        settings.pop(name, None)
    return SentinelConnectionPool(url.primary, sentinels, ssl=url.has_tls, **settings)


def _is_refusal(error: Exception) -> bool:
    refusals = (exceptions.AuthenticationError, exceptions.NoPermissionError, exceptions.AskError)
    is_forbidden = isinstance(error, refusals) or any(words in str(error) for words in _FORBIDDEN)
    return is_forbidden or _certificate_error(error) is not None


def _certificate_error(error: BaseException | None) -> ssl.SSLCertVerificationError | None:
    if error is None or isinstance(error, ssl.SSLCertVerificationError):
        return error
    return _certificate_error(error.__cause__ or error.__context__)
