"""A feed over real loader and tokenizer processes gives the batches of the plain pipeline."""

import asyncio
import signal
import subprocess
from dataclasses import dataclass

import pytest

from paceline.base.errors import InputError
from paceline.bus.heartbeats import announce_departure
from paceline.config.load import load_data
from paceline.data.feed.feed import Feed, survey, sweep_feeds
from paceline.data.feed.fetch import BatchGone, Fetcher
from paceline.data.feed.store import CHUNKS, FeedStore
from paceline.data.listing.list_files import list_files
from paceline.wire.messages.data import ChunkEncoded
from tests.data.samples import as_jsonl, documents, plain, run, write, write_job


@dataclass
class Job:
    path: str
    bus: object
    membership: object

    def __post_init__(self):
        self.seed, self.config = load_data(self.path)
        # Several lanes, which real data has only from a few megabytes on.
        self.listing = {**list_files(self.config, "train"), "lanes": 4}

    def feed(self, **options):
        return Feed(self.bus, self.membership, self.config, self.seed, "train", self.listing, **options)

    def expected(self, **options):
        return [
            (cursor, plain(batch))
            for cursor, batch in run(self.config, self.seed, listing=self.listing, **options)
        ]

    async def fetch(self, info):
        ((batch,),) = await Fetcher(self.bus, self.config).fetch_parts([info.ref], None)
        return batch

    async def take(self, feed, count=None):
        taken = []
        while len(taken) != count and (info := await feed.next()):
            taken.append((info.cursor, plain(await self.fetch(info))))
            await feed.release(info)
        return taken


@pytest.fixture
def job(tmp_path, bus, membership):
    write(tmp_path / "data.jsonl", as_jsonl(documents(1500)) + b"broken\n")
    return Job(
        write_job(tmp_path, 3, path="data.jsonl", max_length=96, batch_size=16, buffer_size=40),
        bus,
        membership,
    )


async def feed_keys(bus):
    return await bus.connection.redis.keys(bus.key("feed:*"))


async def test_tickets_equal_the_plain_pipeline_and_resume_and_leave_no_keys(job, start_service):
    for name in ("loader", "loader", "tokenizer", "tokenizer"):
        start_service(name, job.path)
    surveyed = await survey(job.bus, job.membership, job.config, job.seed, "train")
    assert surveyed.listing == list_files(job.config, "train")
    expected = job.expected(epochs=2)

    async with job.feed(epochs=2) as whole, job.feed(cursor=expected[30][0], epochs=2) as resumed:
        assert await asyncio.gather(job.take(whole), job.take(resumed)) == [expected, expected[31:]]
        assert await whole.next() is None
    async with job.feed(cursor=expected[-2][0], epochs=2) as feed:
        last = await feed.next()
    assert (last.epoch, last.skipped, last.report["bad_records"][0]["line"]) == (1, 1, 1501)
    with pytest.raises(BatchGone):
        await job.fetch(last)
    assert await feed_keys(job.bus) == []


@pytest.mark.parametrize("victim", ["loader", "tokenizer"])
async def test_killed_frozen_and_added_services_change_nothing(job, start_service, victim):
    start_service("tokenizer" if victim == "loader" else "loader", job.path)
    first = start_service(victim, job.path, "--member", "first")
    async with job.feed(epochs=2) as feed:
        taken = await job.take(feed, 10)
        first.kill()
        first.wait()
        await announce_departure(job.bus, "first", "killed")
        second = start_service(victim, job.path)
        taken += await job.take(feed, 30)
        second.send_signal(signal.SIGSTOP)
        start_service(victim, job.path)
        taken += await job.take(feed, 30)
        second.send_signal(signal.SIGCONT)
        taken += await job.take(feed)
    assert len(taken) > 100
    assert taken == job.expected(epochs=2)


async def test_chunks_that_are_lost_on_the_way_are_asked_for_again(job, start_service):
    start_service("loader", job.path)
    async with job.feed() as feed:
        await anext(job.bus.follow(CHUNKS))
        await job.bus.delete(CHUNKS)
        start_service("tokenizer", job.path)
        assert await job.take(feed, 20) == job.expected(most=20)


async def test_read_ahead_is_bounded_and_every_key_expires(job, start_service):
    start_service("loader", job.path)
    start_service("tokenizer", job.path)
    redis = job.bus.connection.redis
    async with job.feed() as feed:
        await job.take(feed, 200)
        keys = [*await feed_keys(job.bus), job.bus.key(CHUNKS)]
        assert 3 < len(keys) < 16
        assert -1 not in [await redis.ttl(key) for key in keys]


async def test_a_service_with_other_settings_exits_and_the_right_one_serves(job, start_service, tmp_path):
    other = write_job(tmp_path, 3, "other.toml", path="data.jsonl", max_length=97)
    start_service("loader", job.path)
    wrong = start_service("tokenizer", other, stderr=subprocess.PIPE, text=True)
    async with job.feed() as feed:
        _, said = await asyncio.to_thread(wrong.communicate)
        assert (wrong.returncode, feed.poll_cut()) == (2, None)
        assert "other [data] settings" in said
        start_service("tokenizer", job.path)
        assert await job.take(feed, 3) == job.expected(most=3)


async def test_a_file_that_changes_fails_the_feed_with_its_name(job, start_service, tmp_path):
    start_service("loader", job.path)
    write(tmp_path / "data.jsonl", as_jsonl(documents(10)))
    async with job.feed() as feed:
        with pytest.raises(InputError, match=r"data\.jsonl changed while in use"):
            await feed.next()


async def test_late_reports_bring_no_key_back_and_a_sweep_spares_guests(bus):
    store, guest = FeedStore(bus, "feed:a"), FeedStore(bus, "guest:b")
    for each in (store, guest):
        await each.keep({}, 0, ())
    await store.release(range(2))
    for number in (1, 2, 2):
        await store.report(ChunkEncoded(number=number, rows=2, piece_rows=1, tally={}), [b"a", b"b"])
    assert [await bus.connection.redis.xlen(store.rows_key(number)) for number in (1, 2)] == [0, 2]

    await sweep_feeds(bus)
    await store.report(ChunkEncoded(number=3, rows=1, piece_rows=1, tally={}), [b"a"])
    assert await feed_keys(bus) == []
    assert await guest.wants()


async def test_a_cancellation_that_meets_the_closing_is_not_lost(job, monkeypatch):
    """The coordinator cancels the validation's feed at the job's end, and would wait for it for ever."""
    delete = FeedStore.delete

    async def delete_as_the_cancellation_comes(store, chunks):
        await delete(store, chunks)
        asyncio.get_running_loop().call_soon(task.cancel)

    async def use_and_go_on():
        async with job.feed():
            await asyncio.sleep(0.01)
        await asyncio.sleep(0)

    monkeypatch.setattr(FeedStore, "delete", delete_as_the_cancellation_comes)
    task = asyncio.create_task(use_and_go_on())
    await asyncio.wait([task])
    assert task.cancelled()
