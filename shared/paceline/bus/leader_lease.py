"""Which coordinator is active. The lease only keeps them from competing; generations keep them safe."""

import asyncio

from paceline.base.tasks import at_most
from paceline.bus import keys
from paceline.bus.bus import Bus

LEASE_MS = 3000

_TAKE = """
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] and holder ~= ARGV[2] then return holder end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[3])
return ARGV[1]
"""
_GIVE_UP = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"


async def holder(bus: Bus) -> str | None:
    (member,) = await bus.connection.run(("GET", bus.key(keys.LEASE)))
    return member.decode() if member else None


async def take(bus: Bus, member: str, instead_of: str = "") -> str:
    """Take or renew the lease, unless a third member has it. Returns the holder."""
    (taken,) = await bus.connection.run(("EVAL", _TAKE, 1, bus.key(keys.LEASE), member, instead_of, LEASE_MS))
    return str(taken.decode())


async def keep(bus: Bus, member: str) -> None:
    """Renew the lease, and return when it is lost."""
    while await take(bus, member) == member:
        await asyncio.sleep(LEASE_MS / 4000)


async def give_up(bus: Bus, member: str) -> None:
    async with at_most(1):
        await bus.connection.run(("EVAL", _GIVE_UP, 1, bus.key(keys.LEASE), member))
