"""Commands to Redis and their replies, at under half the processor time of the client's own pipeline.

That time is taken from the trainers. Most of it goes into the pool's bookkeeping and into packing, so a
connection is kept here between calls, and hiredis packs the commands.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hiredis import pack_command
from redis import exceptions
from redis.asyncio import Connection, Redis

Command = tuple[Any, ...]
"""A Redis command and its arguments, one item each."""


class Pipeline:
    def __init__(self, redis: Redis) -> None:
        self._redis, self._pool = redis, redis.connection_pool
        self._idle: list[Connection] = []

    async def run(self, commands: Sequence[Command]) -> list[Any]:
        connection = await self._acquire()
        try:
            await connection.send_packed_command(list(map(pack_command, commands)), check_health=False)
            replies = [await self._redis.parse_response(connection, command[0]) for command in commands]
        except BaseException:
            await self._discard(connection)  # Replies may still be on their way.
            raise
        self._idle.append(connection)
        return replies

    async def close_idle(self) -> None:
        """Close the idle connections, as they may lead to a server that has been replaced."""
        while self._idle:
            await self._discard(self._idle.pop())

    async def _acquire(self) -> Connection:
        while self._idle:
            connection = self._idle.pop()
            with suppress(exceptions.ConnectionError, OSError):  # The server has closed it.
                if connection.is_connected and not await connection.can_read():
                    return connection
            await self._discard(connection)
        taken: Connection = await self._pool.get_connection()
        return taken

    async def _discard(self, connection: Connection) -> None:
        await connection.disconnect(nowait=True)
        await self._pool.release(connection)
