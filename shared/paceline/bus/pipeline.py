"""Commands to Redis and their replies, at under half the processor time of the client's own pipeline.

That time is taken from the trainers. Most of it goes into the pool's bookkeeping and into packing, so a
connection that has served is kept here, and hiredis packs.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hiredis import pack_command
from redis import exceptions
from redis.asyncio import Connection, Redis

Command = tuple[Any, ...]
"""A Redis command and its arguments, a word to each."""


class Pipeline:
    def __init__(self, redis: Redis) -> None:
        self._redis, self._pool = redis, redis.connection_pool
        self._kept: list[Connection] = []

    async def run(self, commands: Sequence[Command]) -> list[Any]:
        connection = await self._take()
        try:
            await connection.send_packed_command(list(map(pack_command, commands)), check_health=False)
            replies = [await self._redis.parse_response(connection, command[0]) for command in commands]
        except BaseException:
            await self._drop(connection)  # Replies may still be on their way.
            raise
        self._kept.append(connection)
        return replies

    async def forget(self) -> None:
        """Close the kept connections, as they may lead to a server that has been replaced."""
        while self._kept:
            await self._drop(self._kept.pop())

    async def _take(self) -> Connection:
        while self._kept:
            connection = self._kept.pop()
            with suppress(exceptions.ConnectionError, OSError):  # The server has closed it.
                if connection.is_connected and not await connection.can_read():
                    return connection
            await self._drop(connection)
        taken: Connection = await self._pool.get_connection()
        return taken

    async def _drop(self, connection: Connection) -> None:
        await connection.disconnect(nowait=True)
        await self._pool.release(connection)
