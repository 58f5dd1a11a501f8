"""Asks Redis Sentinel which server is the primary."""

import asyncio
from typing import Any

from redis import exceptions
from redis.asyncio import Redis

from paceline.base.address import Address
from paceline.base.errors import InputError
from paceline.bus.url import RedisUrl

_ANSWER_SECONDS = 2.0


class Sentinels:
    """Stands in for the client's own `Sentinel`, which waits for ever for a frozen one."""

    def __init__(self, url: RedisUrl, client_settings: dict[str, Any]) -> None:
        self._url = url
        self._clients = {
            host: Redis(
                host=host.host, port=host.port, ssl=url.has_tls, **url.sentinel_settings, **client_settings
            )
            for host in url.hosts
        }
        self._first = url.hosts[0]
        """The one that answered last."""

    async def discover_master(self, name: str) -> Address:
        """A wrong URL is blamed only if every sentinel does so, since one may have just been set up."""
        failures: dict[Address, Exception] = {}
        for host in sorted(self._clients, key=lambda host: host != self._first):
            try:
                primary = await self._ask(host, name)
            except (exceptions.RedisError, OSError, InputError) as error:
                failures[host] = error
            else:
                self._first = host
                return primary
        if all(isinstance(error, InputError) for error in failures.values()):
            raise failures[self._first]
        causes = "; ".join(f"{host}: {str(error) or 'no answer'}" for host, error in failures.items())
        raise exceptions.ConnectionError(f"no sentinel names the primary ({causes})") from failures[
            self._first
        ]

    async def close(self) -> None:
        for client in self._clients.values():
            await client.aclose()

    async def _ask(self, sentinel: Address, name: str) -> Address:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                found = await self._clients[sentinel].execute_command(
                    "SENTINEL", "GET-MASTER-ADDR-BY-NAME", name
                )
        except (exceptions.AuthenticationError, exceptions.ResponseError) as error:
            raise InputError(
                f"{sentinel} refused us as a sentinel: {error} Check its port in PACELINE_REDIS_URL, "
                "and ?sentinel_password=."
            ) from None
        if not found:
            raise InputError(
                f"the sentinel at {sentinel} knows no primary {name!r}; check PACELINE_REDIS_URL"
            )
        return Address(found[0].decode(), int(found[1]))
