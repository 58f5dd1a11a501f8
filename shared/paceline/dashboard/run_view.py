"""One run as the dashboard sees it: through its folder. It blocks, and is for one thread at a time."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from paceline.base.url_secrets import redact
from paceline.base.values import Json
from paceline.checkpoint.best_step import figures_in
from paceline.checkpoint.metrics_log import last_validation
from paceline.checkpoint.run_folder import SAMPLES, RunFolder
from paceline.checkpoint.run_records import RunRecords
from paceline.checkpoint.server_record import server_records
from paceline.checkpoint.shard_file import DamagedCheckpoint
from paceline.checkpoint.store import CheckpointId
from paceline.config.resolve import flatten
from paceline.config.section import spell
from paceline.config.tensor_spec import ITEM_SIZES
from paceline.dashboard.curves import Curves
from paceline.dashboard.events import RunEvent, RunEvents, read_events
from paceline.dashboard.overview import Overview, read_overview

_SAMPLE = re.compile(r"step-(\d+)\.(txt|png)")
_SAMPLES_LISTED = 100
_FROM_SUMMARY = {"error", "loss", "validation", "seconds", "skipped_records", "audited_batches"}
_OF_PROCESSES = {"error", "bottleneck", "stages", "members", "throughput", "seconds_behind"}
_WHILE_RUNNING = {"seconds_left", "stalled_seconds", "notice", "waiting_for"}


class RunView:
    def __init__(
        self,
        folder: RunFolder,
        live: Callable[[], Overview | None] = lambda: None,
        unpublished: Callable[[], Sequence[Json]] = tuple,
        events: Callable[[], Sequence[RunEvent]] = tuple,
    ) -> None:
        """A coordinator knows more than the folder: the `live` overview, metrics lines and events."""
        self.folder = folder
        self._live, self._unpublished, self._events = live, unpublished, events
        self._curves = Curves(folder.files)
        self._sizes: dict[CheckpointId, int] = {}

    def overview(self) -> Json:
        folder, live, records = self.folder, self._live(), self._records()
        overview, submission = live or self._stored_overview(records), records.submission
        has_ended = overview.state not in ("pending", "running")
        shown = overview.model_dump(exclude={"dashboard", "is_watched"})
        if records.launch and records.launch.is_live():
            for stage in shown["stages"]:
                stage["wanted"] = (submission or records.launch).replicas.get(stage["service"])
        parent, servers = folder.read_parent(), server_records(folder)
        return shown | {
            "checkpoint_step": next((each.step for each in folder.checkpoints.committed()), None),
            "delta_step": self._delta_step() if overview.records is not None or not has_ended else None,
            "parent": parent and parent.model_dump(include={"run", "step"}),
            "servers": [
                each.model_dump(include={"url", "host", "pid", "step"}) for each in servers if each.is_live()
            ],
            "submission": submission
            and submission.model_dump(include={"on", "id", "reason"}) | {"has_started": records.has_started},
            "is_interrupted": not live and records.is_interrupted(),
            "resume": records.resume_command(folder) if overview.state in ("failed", "stopped") else None,
        }

    def settings(self) -> Json:
        """By dotted key, with the defaults filled in."""
        job = self.folder.read_any_job()
        values = (
            job.model_dump(mode="json", exclude_none=True, exclude={"out", "launch", "watch"}) if job else {}
        )
        return {"settings": {key: redact(spell(each)) for key, each in flatten(values).items() if each != []}}

    def curves(self, first: int | None, last: int | None, points: int) -> Json:
        self._curves.refresh(self._unpublished())
        return self._curves.downsample(first, last, points)

    def events(self) -> Json:
        live = tuple(self._events())
        return (RunEvents(marks=live) if live else read_events(self.folder)).model_dump()

    def checkpoints(self) -> Json:
        store = self.folder.checkpoints
        found = [
            {**each._asdict(), "location": store.url(each), "bytes": self._size(each)}
            for each in store.committed()
        ]
        return {"checkpoints": found}

    def samples(self) -> Json:
        matches = filter(None, map(_SAMPLE.fullmatch, self.folder.files.names(SAMPLES)))
        found = sorted(((int(match[1]), match[0]) for match in matches), reverse=True)
        return {"samples": [{"step": step, "name": name} for step, name in found[:_SAMPLES_LISTED]]}

    def sample(self, name: str) -> bytes | None:
        return self.folder.files.read(f"{SAMPLES}/{name}") if _SAMPLE.fullmatch(name) else None

    def _records(self) -> RunRecords:
        """A launcher notes the summary's state in its own record only later, and on a full disk never."""
        records = RunRecords.read(self.folder)
        if records.launch and records.summary:
            return records._replace(launch=records.launch.model_copy(update={"state": records.summary.state}))
        return records

    def _stored_overview(self, records: RunRecords) -> Overview:
        """overview.json may be stale, or that of an earlier launch."""
        overview, state, summary = read_overview(self.folder), records.state(), records.summary
        if records.has_started and state in ("pending", "running"):
            return overview.model_copy(update={"state": state})
        stale = _WHILE_RUNNING if records.has_started else _WHILE_RUNNING | _OF_PROCESSES
        known: Json = {name: Overview.model_fields[name].default for name in stale} | {"state": state}
        if summary:
            known |= summary.model_dump(include=_FROM_SUMMARY)
            known |= {
                "step": summary.steps,
                "disagreements": tuple(summary.disagreements),
                "bad_records": tuple(summary.data.get("bad_records", ())),
            }
        else:
            known["step"] = max(overview.step, self.folder.checkpoints.last_sound_step())
        if not known.get("validation"):  # The last launch may have been too short for one.
            known["validation"] = (
                figures_in(last_validation(self.folder.files), "validation") or overview.validation
            )
        if state == "failed" and records.submission and not known.get("error"):
            known["error"] = records.submission.reason
        return overview.model_copy(update=known)

    def _delta_step(self) -> int | None:
        """Of the newest that a server would take."""
        for delta in reversed(self.folder.deltas.listed()):
            with suppress(DamagedCheckpoint):
                if self.folder.deltas.open(delta):
                    return delta.step
        return None

    def _size(self, checkpoint: CheckpointId) -> int | None:
        if checkpoint not in self._sizes:
            try:
                files = self.folder.checkpoints.open(checkpoint)[0].files
            except DamagedCheckpoint:
                return None
            extents = (extent for file in files for extent in file.extents)
            size = sum((each.stop - each.start) * ITEM_SIZES[each.dtype] for each in extents)
            self._sizes = {checkpoint: size, **dict(list(self._sizes.items())[:1000])}
        return self._sizes[checkpoint]
