"""What a connected client holds. It belongs to the client's event loop."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from paceline.base.tasks import at_most, cancel
from paceline.bus.access import Access
from paceline.bus.bus import Bus
from paceline.bus.heartbeats import HeartbeatSender, announce_departure
from paceline.client.params.catalog import Catalog
from paceline.client.params.client_messages import SERVICE, Handler, Mailbox
from paceline.client.params.errors import BarrierBroken
from paceline.client.params.shard_connection import ClientSettings, ShardConnection
from paceline.client.params.shard_group import ShardCall, ShardGroup
from paceline.wire.messages.table_calls import Arrive, Released

_DEPARTURE_SECONDS = 0.5


class Session:
    def __init__(self, shards: ShardGroup, mailbox: Mailbox) -> None:
        self.shards, self.mailbox = shards, mailbox
        self.catalog = Catalog(shards)
        self.followed: set[str] = set()
        """The tables whose last `pull_geo_param` was complete."""
        self._barriers: dict[str, tuple[ShardConnection, asyncio.Lock]] = defaultdict(
            lambda: (ShardConnection(shards.context, 0), asyncio.Lock())
        )

    async def arrive(self, arrival: Arrive) -> None:
        """Each barrier has a connection of its own, so that waiting at one holds up nothing else."""
        connection, lock = self._barriers[arrival.table]
        async with lock:
            self.shards.restarts.check(arrival.table)
            ((released, _),) = await self.shards.send({0: ShardCall(arrival)}, Released, {0: connection})
        if released.problem:
            raise BarrierBroken(f"the {arrival.kind} barrier of table {arrival.table!r}: {released.problem}")

    async def close(self) -> None:
        for connection, _ in self._barriers.values():
            connection.close()
        await self.shards.close()


@asynccontextmanager
async def open_session(
    access: Access, client: str, settings: ClientSettings, handlers: dict[str, Handler]
) -> AsyncIterator[Session]:
    """A job's reader is no member of it. Any other client sends heartbeats, for barriers and messages."""
    async with AsyncExitStack() as stack:
        bus = await stack.enter_async_context(access.bus())
        shards = await ShardGroup.find(bus, access.secret, settings)
        session = Session(shards, Mailbox(bus, client, settings, handlers))
        stack.push_async_callback(session.close)
        await shards.connect()
        if not shards.in_job:
            stack.push_async_callback(_depart, bus, session.mailbox.member)
            heartbeats = HeartbeatSender(bus, SERVICE, session.mailbox.member)
            for task in (heartbeats.beat(), session.mailbox.serve()):
                stack.push_async_callback(cancel, asyncio.create_task(task))
            stack.push_async_callback(session.mailbox.drain)
        yield session


async def _depart(bus: Bus, member: str) -> None:
    async with at_most(_DEPARTURE_SECONDS):
        await announce_departure(bus, member)
