"""Finds what a generation would start from, if its holders have not survived. It reads the run folder."""

import math
from dataclasses import replace

from paceline.base.errors import JobError, PacelineError
from paceline.base.events import Event
from paceline.checkpoint.run_folder import RunFolder
from paceline.checkpoint.store import CheckpointId
from paceline.config.job import Job
from paceline.config.resolve import check_length
from paceline.model.warm_start import warm_start
from paceline_coordinator.modes.mode import mode_of
from paceline_coordinator.protocol.pinned_run import PinnedRun
from paceline_coordinator.protocol.recovery_history import RestorePoint


def find_restore_point(folder: RunFolder, run: PinnedRun, damaged: set[CheckpointId]) -> RestorePoint:
    """A step that the end of the data cut short is made again in full, if there is more data now."""
    committed, train = folder.checkpoints.committed(), run.job.train
    sound = [checkpoint for checkpoint in committed if checkpoint not in damaged]
    if committed and not sound:
        error = JobError(f"every checkpoint in {folder.location} is damaged")
        return RestorePoint(folder.checkpoints.last_sound_step(), error=error)
    newest = _open(folder, run, sound)
    position, earlier = newest.position, [each for each in sound if each.step < newest.position.step]
    has_more_data = position.epoch + 1 < (train.epochs or math.inf)
    if not (has_more_data and mode_of(train).updates.was_cut_short(position, train)):
        return newest
    if not earlier and position.step > 1:
        text = (
            f"step {position.step} had fewer batches, and no checkpoint before it is left. So the run goes "
            "on from it, and differs from one that was this long from the start."
        )
        return replace(newest, note=Event(text, "warning", position.step))
    note = Event(f"step {position.step} had fewer batches, as the data ended there; it is made again")
    replaces = tuple(each for each in sound if earlier and each not in earlier)
    return replace(_open(folder, run, earlier), note=note, replaces=replaces)


def _open(folder: RunFolder, run: PinnedRun, checkpoints: list[CheckpointId]) -> RestorePoint:
    """The first of them. With none, the run starts from `init_from`, or from its own first values."""
    point = RestorePoint(folder.checkpoints.last_sound_step(), next(iter(checkpoints), None))
    try:
        folder.check_can_go_on()
        if not point.checkpoint:
            if isinstance(run.job, Job) and run.job.train.init_from:
                return replace(point, stored=warm_start(run.job, run.stepper, run.tensors, run.tables))
            return point
        manifest, stored = folder.checkpoints.open(point.checkpoint)
        check_length(run.job.train, manifest.position.step, manifest.position.epoch)
        return replace(point, position=manifest.position, stored=stored)
    except PacelineError as error:
        return replace(point, error=error)
