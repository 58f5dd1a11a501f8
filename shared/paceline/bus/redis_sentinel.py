"""redis-py's Sentinel discovery, with a time limit for each sentinel and errors that a user can act on."""

import asyncio
from typing import Any

from redis import exceptions
from redis.asyncio import Redis
from redis.asyncio.sentinel import MasterNotFoundError, Sentinel

from paceline.base.address import Address
from paceline.base.errors import InputError
from paceline.bus.url import RedisUrl

_ANSWER_SECONDS = 2.0


class Sentinels(Sentinel):
    def __init__(self, url: RedisUrl, client_settings: dict[str, Any]) -> None:
        super().__init__([])
        settings = {"ssl": url.has_tls, **url.sentinel_settings, **client_settings}
        self._clients = [_SentinelClient(host, url.primary, settings) for host in url.hosts]
        self.sentinels = list(self._clients)

    async def discover_master(self, service_name: str) -> Address:
        """The URL counts as wrong only if every sentinel says so, since one may have just been set up."""
        try:
            return Address(*await super().discover_master(service_name))
        except MasterNotFoundError:
            failures = {client.address: client.failure for client in self._clients}
        if all(isinstance(error, InputError) for error in failures.values()):
            raise self._clients[0].failure
        causes = "; ".join(f"{host}: {str(error) or 'no answer'}" for host, error in failures.items())
        raise MasterNotFoundError(f"no sentinel names the primary ({causes})") from self._clients[0].failure


class _SentinelClient(Redis):
    failure: Exception
    """Why its last answer was of no use, if it was not. redis-py would keep only the text."""

    def __init__(self, address: Address, primary: str | None, settings: dict[str, Any]) -> None:
        super().__init__(host=address.host, port=address.port, **settings)
        self.address, self._primary = address, primary

    async def sentinel_masters(self) -> Any:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):  # `socket_timeout` can swallow a cancellation.
                primaries = await super().sentinel_masters()
        except (exceptions.AuthenticationError, exceptions.ResponseError) as error:
            advice = "Check its port in PACELINE_REDIS_URL, and ?sentinel_password=."
            self.failure = InputError(f"{self.address} refused us as a sentinel: {error} {advice}")
        except (exceptions.RedisError, OSError) as error:
            self.failure = error
        else:
            if self._primary in primaries:
                self.failure = exceptions.ConnectionError("it reports that the primary is down")
                return primaries
            unknown = f"the sentinel at {self.address} knows no primary {self._primary!r}"
            self.failure = InputError(f"{unknown}; check PACELINE_REDIS_URL")
        return {}
