"""One run as the dashboard sees it: through its folder. It blocks, and is for one thread at a time."""

import re
import shlex
from collections.abc import Callable, Sequence

from paceline.base.url_secrets import redact
from paceline.base.values import Json
from paceline.checkpoint.best_step import figures_in
from paceline.checkpoint.launch_record import live_launch
from paceline.checkpoint.metrics_log import last_validation
from paceline.checkpoint.run_folder import JOB, SAMPLES, RunFolder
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
_FROM_SUMMARY = {"state", "error", "loss", "validation", "seconds", "skipped_records", "audited_batches"}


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
        folder, overview = self.folder, self._live() or self._stored_overview()
        has_ended, launch = overview.state not in ("pending", "running"), live_launch(folder)
        shown = overview.model_dump(exclude={"dashboard", "is_watched"})
        if launch:
            for stage in shown["stages"]:
                stage["wanted"] = launch.replicas.get(stage["service"])
        deltas = folder.deltas.listed() if overview.records is not None or not has_ended else []
        is_resumable = has_ended and overview.state != "succeeded" and folder.files.exists(JOB)
        return shown | {
            "checkpoint_step": next((each.step for each in folder.checkpoints.committed()), None),
            "delta_step": deltas[-1].step if deltas else None,
            "parent": parent.model_dump(include={"run", "step"})
            if (parent := folder.read_parent())
            else None,
            "is_interrupted": has_ended and not self._live() and not folder.read_summary(),
            "resume": shlex.join(["paceline", "run", folder.files.url(JOB)]) if is_resumable else None,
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

    def _stored_overview(self) -> Overview:
        """overview.json may be stale, so the summary and the live processes decide the state."""
        overview, summary = read_overview(self.folder), self.folder.read_summary()
        if not summary and (live_launch(self.folder) or self.folder.live_generation()):
            state = "running" if overview.state == "running" else "pending"
            return overview.model_copy(update={"state": state})
        ended: Json = {"state": "stopped", "seconds_left": None, "stalled_seconds": None, "notice": None}
        if summary:
            ended |= summary.model_dump(include=_FROM_SUMMARY)
            ended |= {
                "step": summary.steps,
                "disagreements": tuple(summary.disagreements),
                "bad_records": tuple(summary.data.get("bad_records", ())),
            }
        if not ended.get("validation"):  # The last launch may have been too short for one.
            ended["validation"] = (
                figures_in(last_validation(self.folder.files), "validation") or overview.validation
            )
        return overview.model_copy(update=ended)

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
