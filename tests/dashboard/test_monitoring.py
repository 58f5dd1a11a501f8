"""Events, usage windows, spans, traces and TensorBoard's files, without a job."""

import asyncio
import logging
import time

import pytest

from paceline.base.events import Event, warn
from paceline.base.tasks import cancel
from paceline.bus import keys
from paceline.bus.membership import Membership
from paceline.dashboard.trace import StepEnd, Timeline, Track, to_chrome
from paceline.service import spans, usage
from paceline.storage.folder import open_folder
from paceline.wire.messages.members import AskUsage, Heartbeat, Left, Notice
from paceline_coordinator.monitor.event_forwarding import EventForwarder
from paceline_coordinator.monitor.event_log import EventLog
from paceline_coordinator.monitor.tensorboard import TensorBoardWriter
from paceline_coordinator.monitor.usage_windows import UsageWindows
from paceline_coordinator.protocol.actions import MemberLost, departure_event
from tests.dashboard.runs import line_of


def beat(member):
    return Heartbeat(member=member, service="trainer", host="here", pid=1, ready=True)


def test_kills_joins_and_silences_are_marked_once_but_not_the_first_gathering():
    membership, event_log = Membership(), EventLog()

    def on_message(*messages, now, is_training=True):
        for message in messages:
            membership.observe(message, now)
        event_log.observe(membership, 7, now, is_training)

    on_message(beat("trainer-0-aaaaaa"), beat("trainer-1-bbbbbb"), now=0, is_training=False)
    crash = Left(member="trainer-0-aaaaaa", crash="was killed by SIGKILL")
    on_message(crash, now=0.1)
    event_log.add(departure_event(crash), 7, 0.2)
    for tick in range(1, 15):
        on_message(beat("trainer-0-cccccc"), now=0.4 * tick)
    on_message(beat("trainer-1-bbbbbb"), Left(member="trainer-0-cccccc"), now=6)
    assert [(event.kind, event.text) for event in event_log.events] == [
        ("kill", "trainer-0-aaaaaa was killed by SIGKILL"),
        ("join", "trainer-0-cccccc joined"),
        ("kill", "trainer-1-bbbbbb fell silent"),
        ("leave", "trainer-0-cccccc left"),
        ("join", "trainer-1-bbbbbb is back"),
    ]
    assert list(event_log.restarts(["trainer-0-dddddd", "trainer-1-bbbbbb"]).values()) == [1, 0]


def test_a_death_that_ends_a_generation_is_listed_once_and_a_reminder_once_a_step():
    event_log, crash = EventLog(), Left(member="params-0", crash="was killed")
    waiting, back = Event("waiting", "warning"), Event("params-0 is back", "join", member="params-0")
    for event in (MemberLost("params-0", crash).event, Event("no kind"), waiting, waiting):
        event_log.add(event, 5, 0.0)
    for event in (departure_event(crash), waiting, back, departure_event(crash)):
        event_log.add(event, 6, 0.0)
    assert [(event.kind, event.step) for event in event_log.events] == [
        *[("kill", 5), ("warning", 5)],
        *[("warning", 6), ("join", 6), ("kill", 6)],
    ]


def test_a_silent_member_that_is_then_killed_counts_once_and_shows_the_cause():
    event_log, crash = EventLog(), departure_event(Left(member="params-0", crash="was killed"))
    for event in (Event("params-0 fell silent", "kill", member="params-0"), crash, crash):
        event_log.add(event, 5, 0.0)
    assert [(event.kind, event.text) for event in event_log.events] == [
        ("kill", "params-0 fell silent"),
        ("warning", "params-0 was killed"),
    ]


async def test_events_of_any_thread_are_forwarded_and_log_records_are_not(bus):
    shown = asyncio.Queue()
    forwarding = asyncio.create_task(EventForwarder(bus, shown.put_nowait).forward())
    await asyncio.sleep(0)
    logging.getLogger("a_library").warning("not the job's")
    await asyncio.to_thread(warn, "skipping caf\udce9.txt")
    assert await shown.get() == Event("skipping caf\\udce9.txt", "warning")
    assert (await anext(bus.follow(keys.EVENTS))).message == Notice(text="skipping caf\\udce9.txt")
    await cancel(forwarding)


def test_many_checkpoints_crowd_out_no_kill():
    event_log = EventLog()
    event_log.add(Event("gone", "kill"), 0, 0.0)
    for step in range(1, 301):
        event_log.add(Event("saved", "checkpoint"), step, step)
    assert [event.step for event in event_log.events] == [0, *range(101, 301)]


def test_time_is_counted_from_step_to_step_and_never_across_a_fault():
    clock = UsageWindows()

    def finish(*ends):
        for step, at in ends:
            clock.observe(StepEnd(step, 2 * step, at))
        if stretch := clock.next_window():
            clock.add(*stretch, {})
        return clock.whole.steps, clock.whole.seconds

    assert finish((1, 30)) == (0, 0)
    assert finish((2, 31), (3, 32)) == finish() == (2, 2)
    clock.start_anew(40)
    assert finish((4, 33), (5, 50), (6, 51)) == (3, 3)
    assert finish((3, 70), (4, 80)) == (4, 13)
    assert (clock.recent.steps, clock.recent.batches) == (1, 2)


@pytest.mark.parametrize("ahead", [0, 500])
async def test_a_member_reports_its_spans_by_the_clock_of_redis(bus, monkeypatch, ahead):
    real, now = time.time, time.time()
    monkeypatch.setattr(time, "time", lambda: real() + ahead)
    monkeypatch.setattr(spans, "_recent", type(spans._recent)())
    monkeypatch.setattr(spans, "_step", None)
    meter = usage.Meter(bus)
    meter.start()
    spans.record("compute", 3, now + ahead + 90, 20)
    spans.record("compute", 4, now + ahead + 150, 30)
    spans.record("compute", 5, now + ahead + 210, 5)
    with spans.span("encode"):
        answer = await meter.read(AskUsage(since=now + 100, until=now + 200, detailed=True), 0, ())
    assert answer.seconds == pytest.approx(100)
    assert answer.totals == {"compute": (2, pytest.approx(40, abs=2)), "encode": (0, pytest.approx(100))}
    assert [(step, start - now) for _, step, start, _ in answer.spans] == [
        (3, pytest.approx(90, abs=2)),
        (4, pytest.approx(150, abs=2)),
    ]


def test_a_trace_holds_the_last_steps_and_gives_overlapping_spans_their_own_rows():
    work = [
        ("compute", 2, 10.5, 0.25),
        ("compute", 3, 10.75, 0.75),
        ("fetch", 3, 11.25, 0.5),
        ("push", 3, 11.5, 9),
    ]
    track = Track(member="trainer-0", service="trainer", spans=work)
    timeline = Timeline(ends=[(1, 1, 10.0), (2, 2, 11.0), (3, 3, 12.0)], tracks=[track])
    events = to_chrome(Timeline.load(timeline.dump(), "spans.json"), steps=1)["traceEvents"]
    assert [(each["name"], each["tid"], each["ts"], each["dur"]) for each in events if each["ph"] == "X"] == [
        ("step 3", 0, 0, 1_000_000),
        ("compute", 0, 0, 500_000),
        ("fetch", 1, 250_000, 500_000),
        ("push", 0, 500_000, 500_000),
    ]


@pytest.mark.parametrize("where", ["{}", "memory://{}"])
async def test_tensorboard_reads_each_step_once_after_a_rollback(tmp_path, where):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder = open_folder(where.format(tmp_path / "run"))
    (tmp_path / "run").mkdir()
    writer = TensorBoardWriter(folder)
    for losses in ({1: 9, 2: 8, 3: 7}, {2: 6, 3: 5, 4: 4}):
        for step, loss in losses.items():
            writer.add(line_of(step, loss, validation_loss=loss + 1) | {"gradient_norm": None}, time.time())
        await writer.flush(is_last=True)
    for name in folder.names("tensorboard"):
        (tmp_path / name).write_bytes(folder.read(f"tensorboard/{name}"))
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [(each.step, each.value) for each in events.Scalars("train/loss")] == [
        (1, 9),
        (2, 6),
        (3, 5),
        (4, 4),
    ]
    assert events.Scalars("validation/loss")[-1].value == 5
