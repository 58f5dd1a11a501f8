"""A run's job for the tools, with the code and the tokenizer that it was trained with.

The user's own files serve while they are unchanged, since a recipe may read what lies beside it. After
that, the run's copies do.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from paceline.base.errors import InputError
from paceline.base.scratch_folder import scratch_folder
from paceline.checkpoint.best_step import BestStep
from paceline.checkpoint.run_folder import PINS, Pins, RunFolder, open_run
from paceline.config.job import Job
from paceline.config.locations import PINNED_CODE, PINNED_TOKENIZER, copy_of, with_locations
from paceline.config.resolve import check_sources_unchanged, digest_sources, read_sources
from paceline.model.export_folder import DESCRIPTION
from paceline.service.resume import resume
from paceline.storage.folder import inside


class TrainedRun(NamedTuple):
    run: RunFolder
    job: Job
    pins: Pins

    def step_or_best(self, step: int | None) -> int | None:
        return BestStep.of(self.run, self.job.train).step if step is None else step


def open_run_or_export(location: str) -> tuple[RunFolder, str | None]:
    """For a model folder, what it holds of its run, and its own location."""
    if (described := RunFolder(f"{location.rstrip('/')}/{DESCRIPTION}")).files.exists(PINS):
        return described, location
    return open_run(location), None


@contextmanager
def as_trained(run: RunFolder) -> Iterator[TrainedRun]:
    job, pins = run.require_job(), run.read_pins()
    assert pins
    job, pins = resume(job, run, pins)
    sources = pins.model.identity.sources
    copies = {
        PINNED_CODE: {}
        if _digests(job, pins).items() >= sources.items()
        else _read(run, PINNED_CODE, sources),
        PINNED_TOKENIZER: _tokenizer_unless_same(run, job, pins),
    }
    with scratch_folder() as scratch:
        for folder, files in copies.items():
            for name, data in files.items():
                (scratch / folder / inside(name)).parent.mkdir(parents=True, exist_ok=True)
                (scratch / folder / name).write_bytes(data)

        def use_copy(key: str, location: str) -> str:
            copy = copy_of(key, location)
            is_needed = copy and any(copy.startswith(folder) for folder in copies if copies[folder])
            return f"{scratch}/{copy}" if is_needed else location

        job = Job.parse(with_locations(job.model_dump(exclude_none=True), use_copy))
        check_sources_unchanged(_digests(job, pins), sources)
        yield TrainedRun(run, job, pins)


def _digests(job: Job, pins: Pins) -> dict[str, str]:
    return digest_sources(read_sources(job, pins.model.identity.sources))


def _read(run: RunFolder, folder: str, names: Iterable[str]) -> dict[str, bytes]:
    return {name: data for name in names if (data := run.files.read(f"{folder}/{name}")) is not None}


def _tokenizer_unless_same(run: RunFolder, job: Job, pins: Pins) -> dict[str, bytes]:
    if not (pin := pins.listings["train"]["pin"]):
        return {}
    from paceline.data.text.vocabulary import FILES, fits_pin, load_vocabulary

    kept = _read(run, PINNED_TOKENIZER, FILES)
    if "tokenizer.json" not in kept:
        if not fits_pin(load_vocabulary(job.data.tokenizer).digest, pin["digest"]):
            raise InputError(
                f"the tokenizer {job.data.tokenizer} has changed since {run.location} was trained, "
                "and that run has no copy of it. Restore it."
            )
        return {}
    with suppress(InputError):
        if load_vocabulary(job.data.tokenizer).files() == kept:
            return {}
    return kept
