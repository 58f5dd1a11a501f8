"""The run folder: what is in it, and who may act on it.

job.toml        the resolved job              generations/  one file for each generation claimed
pins.json       the files and model in use    launches/     one file for each `paceline run`
metrics.jsonl   one line a step               checkpoints/  see `paceline.checkpoint.store`
summary.json    how the run ended             submissions/  see `paceline.launch.submission`
pinned/         copies of the user's code and of the tokenizer
checks.json     what is checked, and found   parent.json   the run that it was forked from
frozen/         the frozen parameters        trackers.json the id under which trackers know it
deltas/         what servers follow          cuts.json     where a parent cut its stream
logs/  model/  samples/  tensorboard/  wandb/

overview.json, marks.json and spans.json are for people to look at; see `paceline.dashboard`.
"""

import tomllib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

from pydantic import Field

from paceline.base.errors import BadBatch, InputError, PacelineError
from paceline.base.url_secrets import conceal
from paceline.base.values import Json
from paceline.checkpoint.checks_record import Checks, Parent
from paceline.checkpoint.deltas import DELTAS, DeltaStore
from paceline.checkpoint.folder_lease import FolderLease
from paceline.checkpoint.json_file import DamagedDocument, Document
from paceline.checkpoint.store import FROZEN, CheckpointId, CheckpointStore
from paceline.config.data import Split
from paceline.config.job import AnyJob, Job, ScriptJob, parse_any_job
from paceline.config.load import dump_job, load_out, load_run_job
from paceline.config.train import TrainConfig
from paceline.storage.folder import Folder, open_folder
from paceline.storage.urls import anchor
from paceline.wire.messages.members import Ending
from paceline.wire.messages.model import Described
from paceline.wire.messages.shards import Position

D = TypeVar("D", bound=Document)

JOB = "job.toml"
PINS = "pins.json"
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
MODEL = "model"
LOGS = "logs"
SAMPLES = "samples"
OVERVIEW = "overview.json"
RUN_EVENTS = "marks.json"
SPANS = "spans.json"
TENSORBOARD = "tensorboard"
SUBMISSIONS = "submissions"
PINNED = "pinned"
KNOWN_BATCH = "pinned/known-batch"
CHECKS = "checks.json"
PARENT = "parent.json"
REPLAY = "replay.json"
"""Only in the scratch folder in which a script's steps are made again."""


class Pins(Document):
    """What a run found at its first launch, beyond its settings."""

    listings: dict[Split, Json]
    model: Described
    job: Json | None = None
    """As it was last launched, so with the locations that the listings have. Anyone may edit job.toml."""


class Summary(Document):
    state: Ending
    steps: int = 0
    batches: int = 0
    skipped_records: int = 0
    loss: float | None = None
    validation: dict[str, float | None] | None = None
    test: dict[str, float | None] | None = None
    best_step: int | None = None
    """Under `train.keep_best`, the step of the model and of the two figures above."""
    bottleneck: str | None = None
    weights_sha256: str | None = None
    restarts: int = 0
    seconds: float = 0.0
    data: Json = Field(default_factory=dict)
    audited_batches: int = 0
    disagreements: list[Json] = Field(default_factory=list)
    arithmetic_changes: list[Json] = Field(default_factory=list)
    skipped_batches: list[int] = Field(default_factory=list)
    parent: Json | None = None
    bad_batch: int | None = None
    """The one at which the job has failed."""
    error: str | None = None
    exit_status: int = 0

    @classmethod
    def at(cls, position: Position, state: Ending) -> Self:
        shared = position.model_dump(include={"batches", "skipped_records", "loss"})
        return cls(
            state=state,
            steps=position.step,
            seconds=round(position.seconds, 3),
            data=position.data_report,
            audited_batches=position.audited,
            **shared,
        )

    def failed_with(self, error: PacelineError) -> Self:
        return self.model_copy(
            update={"state": "failed", "error": str(error), "exit_status": error.exit_status}
            | ({"bad_batch": error.number} if isinstance(error, BadBatch) else {})
        )


class Claims:
    """Numbered files, each created exclusively. Whoever created the highest is in charge."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder = folder
        self._name = name

    def newest(self) -> int:
        numbers = (name.removesuffix(".json") for name in self._folder.names(self._name))
        return max((int(number) for number in numbers if number.isdigit()), default=0)

    def file(self, number: int) -> str:
        return f"{self._name}/{number:06}.json"

    def claim(self, number: int, content: Document) -> bool:
        return self._folder.create(self.file(number), content.dump())


class GenerationClaim(FolderLease):
    IS_EXPENDABLE = True

    job_id: str
    redis: str
    """The server's address, without credentials."""
    bus: str

    def shares_lease_with(self, other: "GenerationClaim") -> bool:
        """One Redis may go by several addresses, and has a new identity after each restart."""
        return self.job_id == other.job_id and (self.redis == other.redis or self.bus == other.bus)


class RunFolder:
    def __init__(self, location: str) -> None:
        self.location = conceal(location)
        self.files = open_folder(location)
        self.deltas = DeltaStore(self.files)
        self.checkpoints = CheckpointStore(self.files)
        self.generations = Claims(self.files, "generations")
        self.launches = Claims(self.files, "launches")

    def is_run(self) -> bool:
        return bool(self.launches.newest() or self.generations.newest())

    def check_usable(self) -> None:
        """Refuse a folder in which a run would overwrite files that no run wrote."""
        ours = (
            JOB,
            PINS,
            PINNED,
            CHECKS,
            PARENT,
            METRICS,
            SUMMARY,
            MODEL,
            SAMPLES,
            "checkpoints",
            FROZEN,
            DELTAS,
            OVERVIEW,
            RUN_EVENTS,
            SPANS,
        )
        foreign = [name for name in ours if self.files.exists(name)]
        if foreign and not self.is_run():
            raise InputError(
                f"out: {self.location} holds {foreign[0]} but is not a run folder; choose another"
            )

    def has_results(self) -> bool:
        """Whether it has been trained far enough that starting over would destroy something."""
        if self.checkpoints.committed() or self.files.names(MODEL):
            return True
        summary = self.read_summary()
        return bool(summary and summary.steps and summary.state != "failed")

    def check_can_go_on(self) -> None:
        if not self.checkpoints.committed() and self.has_results():
            raise InputError(
                f"the checkpoints of {self.location} are gone, so it cannot go on, and starting over would "
                "replace its model and metrics. Choose another `out`, or delete this one."
            )

    def read(self, kind: type[D], name: str) -> D | None:
        """None if the file is absent, not yet written, damaged and expendable, or another folder's lease."""
        raw = self.files.read(name)
        try:
            found = kind.load(raw, self.files.url(name)) if raw else None
        except DamagedDocument:
            if kind.IS_EXPENDABLE:
                return None
            raise
        return None if isinstance(found, FolderLease) and self._is_copy_of(found.folder) else found

    def _is_copy_of(self, location: str | None) -> bool:
        """Other machines may know this same folder by paths that are not there on this one."""
        here = self.files.local_path("")
        return bool(here and location and Path(location).is_dir() and not here.samefile(location))

    def live_generation(self) -> GenerationClaim | None:
        """The claim of a coordinator that is leading the run now."""
        claim = self.read(GenerationClaim, self.generations.file(self.generations.newest()))
        return claim if claim and claim.is_live() and not self.files.exists(SUMMARY) else None

    def reopen(self) -> None:
        """Remove the summary. To another machine, only that showed that the last coordinator has gone."""
        name = self.generations.file(self.generations.newest())
        if self.files.exists(SUMMARY) and (claim := self.read(GenerationClaim, name)):
            self.files.write(name, claim.model_copy(update={"renewed": 0.0}).dump())
        self.files.remove(SUMMARY)
        self.files.reserve(SUMMARY)

    def read_pins(self) -> Pins | None:
        return self.read(Pins, PINS)

    def read_checks(self) -> Checks:
        return self.read(Checks, CHECKS) or Checks()

    def write_checks(self, checks: Checks) -> None:
        self.files.write(CHECKS, checks.dump())

    def read_parent(self) -> Parent | None:
        return self.read(Parent, PARENT)

    def discard_void_checkpoints(self) -> None:
        checks = self.read_checks()
        for checkpoint in self.checkpoints.committed() if checks.disagreements else ():
            if checks.is_void(*checkpoint):
                self.checkpoints.discard(checkpoint)

    def prune(self, keep: int, generation: int, position: Position, best: Iterable[int] = ()) -> None:
        """The checkpoint that a failed audit would return to stays, as does a fork's first."""
        parent = self.read_parent()
        needed = [min(position.verified.values(), default=position.step), *([parent.step] if parent else [])]
        self.checkpoints.prune(keep, generation, [*needed, *best])

    def with_findings(self, summary: Summary, train: TrainConfig) -> Summary:
        checks, parent = self.read_checks(), self.read_parent()
        skipped = {each for each in (*train.skip_batches, *checks.skipped_batches) if each < summary.batches}
        found = checks.model_dump(mode="json", include={"disagreements", "arithmetic_changes"})
        return summary.model_copy(
            update=found | {"skipped_batches": sorted(skipped), "parent": parent and parent.model_dump()}
        )

    def read_summary(self) -> Summary | None:
        return self.read(Summary, SUMMARY)

    def read_job(self, pins: Pins | None = None) -> Job | None:
        """For what works only with a recipe."""
        if isinstance(job := self.read_any_job(pins), ScriptJob):
            raise InputError(
                f"{self.location} is the run of a script, {Path(job.script).name}, and has no recipe. "
                f"Its weights are in {MODEL}/ once it has finished."
            )
        return job

    def read_any_job(self, pins: Pins | None = None) -> AnyJob | None:
        """The job as it was last launched, if its training has begun."""
        if not (pins := pins or self.read_pins()):
            return None
        try:
            values = pins.job or tomllib.loads((self.files.read(JOB) or b"").decode())
            return parse_any_job(values) if values else None
        except ValueError as error:
            raise InputError(f"{self.files.url(PINS if pins.job else JOB)} is damaged: {error}") from None

    def require_job(self) -> Job:
        """Its job.toml, with the locations that hold for where the run lies now."""
        if not ((raw := self.files.read(JOB)) and self.files.exists(PINS)):
            raise InputError(f"{self.location} has no job.toml or pins.json; its training has not begun")
        self.read_job()
        return load_run_job(raw, anchor(self.location, Path()), lambda: self.files.read(PINS) or b"")

    def choose_checkpoint(self, step: int | None) -> CheckpointId:
        """The one of this step, or the newest."""
        kept = self.checkpoints.committed()
        if not kept:
            raise InputError(f"{self.location} has no checkpoint yet")
        for checkpoint in kept:
            if step in (None, checkpoint.step):
                return checkpoint
        raise InputError(
            f"{self.location} has no checkpoint of step {step}; it has {[each.step for each in kept]}"
        )

    def pin(self, job: AnyJob, pins: Pins) -> None:
        if job.train.accept_new_arithmetic:  # It holds for one launch.
            job = job.model_copy(
                update={"train": job.train.model_copy(update={"accept_new_arithmetic": False})}
            )
        self.files.write(JOB, dump_job(job).encode())
        self.files.write(PINS, pins.model_copy(update={"job": tomllib.loads(dump_job(job))}).dump())

    def unpin(self) -> None:
        """Let the run start over, with any settings. A fork keeps those of its parent."""
        if self.files.exists(PARENT):
            return
        for name in (PINS, KNOWN_BATCH, FROZEN, DELTAS, CHECKS, OVERVIEW, RUN_EVENTS, SPANS):
            self.files.remove(name)

    def write_summary(self, summary: Summary) -> None:
        self.files.write_reserved(SUMMARY, summary.dump())


def open_run(location: str) -> RunFolder:
    """A run that a user has named, which must have been launched or submitted."""
    folder, fix = RunFolder(location), "name the `out` of a job that has been run"
    try:
        with suppress(NotADirectoryError):
            if folder.is_run() or folder.files.exists(PINS) or folder.files.names(SUBMISSIONS):
                return folder
    except OSError as error:
        raise InputError(f"cannot read {location}: {error}") from None
    if location.endswith(".toml"):
        with suppress(InputError):
            fix = f"name that job's `out`, which is {load_out(location)}"
    raise InputError(f"{location} is not a run folder; {fix}")
