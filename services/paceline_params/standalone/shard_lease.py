"""A standalone shard's record in Redis: which process is that shard, and what its successor must restore.

The process writes it before it acknowledges any change to those, and again every second, in case Redis has
restarted. A process that finds another's name there has been taken for dead, and exits.
"""

import asyncio
from collections.abc import Callable

from paceline.base.errors import InputError
from paceline.bus import keys
from paceline.bus.bus import Bus
from paceline.bus.membership import HEARTBEAT_SECONDS, SILENCE_SECONDS, Membership
from paceline.checkpoint.json_file import Document
from paceline.wire.messages.table_calls import TableDefinition

_RENEW_SECONDS = 1.0
_CLAIM_SECONDS = 5
_WRITE = """
local owner = redis.call('HGET', KEYS[1], 'member')
if owner and owner ~= ARGV[1] and owner ~= ARGV[2] then return owner end
redis.call('HSET', KEYS[1], 'member', ARGV[1], 'record', ARGV[3])
redis.call('EXPIRE', KEYS[1], ARGV[4])
return ARGV[1]
"""


class ShardRecord(Document):
    global_step: int = 0
    tables: tuple[tuple[TableDefinition, tuple[str, ...]], ...] = ()
    """Each with the folders to restore it from."""
    taking_over: str | None = None
    """The stopped shard whose tables this process is still reading."""
    journals: tuple[str, ...] = ()
    """Those that are up to date."""


class ShardLease:
    def __init__(self, bus: Bus, index: int, member: str, record: Callable[[], ShardRecord]) -> None:
        self._bus, self._index, self._member, self._record = bus, index, member, record
        self._key = bus.key(keys.shard_lease(index))
        self.predecessor = ""
        self._writing = asyncio.Lock()

    async def read_predecessor(self) -> ShardRecord:
        """The record of the previous process, once that is dead."""
        for _ in range(round(3 * SILENCE_SECONDS / HEARTBEAT_SECONDS)):
            ((member, raw),) = await self._bus.connection.run(("HMGET", self._key, "member", "record"))
            if not member:
                return ShardRecord()
            self.predecessor = member.decode()
            await (membership := Membership()).catch_up(self._bus)
            if not membership.is_live(self.predecessor):
                return ShardRecord.load(raw, f"the Redis key {self._key}")
            await asyncio.sleep(HEARTBEAT_SECONDS)
        raise self._taken(self.predecessor)

    async def claim_if_free(self) -> bool:
        """Whether no live process is the shard, and no other copy is about to be."""
        (member,) = await self._bus.connection.run(("HGET", self._key, "member"))
        await (membership := Membership()).catch_up(self._bus)
        if member and membership.is_live(member.decode()):
            return False
        claim = f"{self._key}:after:{(member or b'').decode()}"
        (before,) = await self._bus.connection.run(
            ("SET", claim, self._member, "NX", "GET", "EX", _CLAIM_SECONDS)
        )
        return before in (None, self._member.encode())

    async def write(self) -> None:
        async with self._writing:
            names = (self._member, self.predecessor)
            command = ("EVAL", _WRITE, 1, self._key, *names, self._record().dump(), keys.TTL_SECONDS)
            (owner,) = await self._bus.connection.run(command)
        if owner.decode() != self._member:
            raise self._taken(owner.decode())

    async def renew_forever(self) -> None:
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            await self.write()

    async def release(self) -> None:
        await self._bus.delete(keys.shard_lease(self._index))

    def _taken(self, owner: str) -> InputError:
        return InputError(
            f"{owner} is shard {self._index} of job {self._bus.job_id!r}; change --shard or --job-id"
        )
