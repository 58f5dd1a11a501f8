import asyncio

import pytest

from paceline.bus import queue as queue_module
from paceline.bus.queue import WorkQueue
from paceline.wire.messages.members import Notice


def note(number):
    return Notice(text=str(number))


async def take_one(queue, worker):
    async with queue.take(worker) as delivery:
        return delivery.message


async def test_workers_share_the_work_and_leave_nothing_behind(bus):
    queue = WorkQueue(bus, "work", limit=10)
    for number in range(6):
        await queue.put(note(number))
    taken = await asyncio.gather(*(take_one(queue, f"worker-{n}") for n in range(6)))
    assert sorted(message.text for message in taken) == list("012345")
    assert await queue.backlog() == 0


async def test_a_full_queue_holds_the_producer_back(bus):
    queue = WorkQueue(bus, "work", limit=2)
    await queue.put(note(0))
    await queue.put(note(1))
    third = asyncio.create_task(queue.put(note(2)))
    async with queue.take("worker"):
        await asyncio.wait([third], timeout=0.1)
        assert not third.done()
        assert await queue.backlog() == 2
    await third
    assert [await take_one(queue, "worker") for _ in range(2)] == [note(1), note(2)]


async def test_work_is_handed_back_when_its_worker_fails(bus):
    queue = WorkQueue(bus, "work", limit=2)
    await queue.put(note(0))
    await queue.put(note(1))
    with pytest.raises(ZeroDivisionError):
        async with queue.take("first"):
            raise ZeroDivisionError
    assert await take_one(queue, "second") == note(0)


async def test_the_work_of_a_dead_worker_goes_to_another(bus, monkeypatch):
    monkeypatch.setattr(queue_module, "CLAIM_EXPIRY_MS", 100)
    queue = WorkQueue(bus, "work", limit=2)
    await queue.put(note(0))
    await bus.connection.redis.xgroup_create(bus.key("work"), queue_module.GROUP, "0")
    assert await bus.connection.redis.xreadgroup(queue_module.GROUP, "dead", {bus.key("work"): ">"})
    assert await take_one(queue, "living") == note(0)


async def test_long_work_stays_with_its_living_worker(bus):
    queue = WorkQueue(bus, "work", limit=2)
    await queue.put(note(0))
    async with queue.take("slow"):
        thief = asyncio.create_task(take_one(queue, "idle"))
        await asyncio.wait([thief], timeout=queue_module.CLAIM_EXPIRY_MS / 1000 + 1.2)
        assert not thief.done()
    thief.cancel()


async def test_a_waiting_worker_outlives_the_loss_of_its_queue(bus):
    queue = WorkQueue(bus, "work", limit=2)
    await queue.put(note(0))
    await take_one(queue, "worker")
    waiting = asyncio.create_task(take_one(queue, "worker"))
    await queue.backlog()
    await bus.sweep()
    await queue.put(note(1))
    assert await waiting == note(1)


async def test_a_malformed_entry_is_counted_and_removed(bus):
    queue = WorkQueue(bus, "work", limit=2)
    await bus.connection.redis.xadd(bus.key("work"), {"m": b"\xc1"})
    await queue.put(note(0))
    assert await take_one(queue, "worker") == note(0)
    assert (bus.refused, await queue.backlog()) == (1, 0)
