"""A few steps of all members on one timeline."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self

from pydantic import BaseModel

from paceline.base.values import Json
from paceline.bus.bus import Bus
from paceline.bus.membership import Membership
from paceline.checkpoint.json_file import Document
from paceline.config.launch import SERVICES
from paceline.dashboard.usage_requests import ask_members
from paceline.service.spans import Span
from paceline.wire.messages.members import AskUsage

MOST_STEPS = 50


class StepEnd(NamedTuple):
    step: int
    batches: int
    time: float
    """By Redis's clock."""

    @classmethod
    def of(cls, line: Json, entry_id: str) -> Self | None:
        """None within a round of `geo` mode, whose lines all come when it ends."""
        if line.get("gradient_norm", 0) is None and not line.keys() & {"delta_norm", "loss_scale"}:
            return None
        return cls(line["step"], line["batches"], entry_time(entry_id))


def entry_time(entry_id: str) -> float:
    return int(entry_id.partition("-")[0]) / 1000


class Track(BaseModel):
    member: str
    service: str
    spans: tuple[Span, ...]


class Timeline(Document):
    """spans.json. It starts where its first `StepEnd` is."""

    IS_EXPENDABLE = True

    ends: tuple[StepEnd, ...]
    tracks: tuple[Track, ...]


async def gather_timeline(
    bus: Bus, membership: Membership, ends: Sequence[StepEnd], seconds: float
) -> Timeline:
    ask = AskUsage(since=ends[0].time, until=ends[-1].time, detailed=True)
    tracks = [
        Track(member=beat.member, service=beat.service, spans=tuple(map(Span._make, usage.spans)))
        for beat, usage in await ask_members(bus, membership, ask, seconds)
    ]
    return Timeline(ends=tuple(ends), tracks=tuple(tracks))


def to_chrome(timeline: Timeline, steps: int) -> Json:
    """Its last steps, in the Trace Event Format. Each member is a process, below one that shows the steps."""
    ends = timeline.ends[-steps - 1 :]
    since, until = ends[0].time, ends[-1].time
    whole = [
        Span(f"step {end.step}", end.step, last.time, end.time - last.time) for last, end in pairwise(ends)
    ]
    members = sorted(timeline.tracks, key=lambda track: (SERVICES.index(track.service), track.member))
    events: list[Json] = []
    for pid, track in enumerate([Track(member="steps", service="steps", spans=tuple(whole)), *members], 1):
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": track.member}})
        events.append({"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}})
        rows: list[float] = []
        for span in sorted(track.spans, key=lambda span: span.start):
            start = round((max(span.start, since) - since) * 1e6)
            end = round((min(span.end, until) - since) * 1e6)
            if start <= end:
                place = {"pid": pid, "tid": _take_row(rows, start, end), "ts": start, "dur": end - start}
                events.append(
                    {"ph": "X", "name": span.name, "cat": track.service, **place, "args": {"step": span.step}}
                )
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _take_row(rows: list[float], start: float, end: float) -> int:
    """Viewers drop spans that overlap in one thread, so such spans get rows of their own."""
    row = next((row for row, free_at in enumerate(rows) if free_at <= start), len(rows))
    rows[row : row + 1] = [end]
    return row
