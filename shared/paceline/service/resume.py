"""Holds a job to the run that it goes on with. What the job reads may have moved, but not changed."""

import os
from pathlib import Path

from paceline.checkpoint.run_folder import Pins, RunFolder
from paceline.config.job import Job
from paceline.config.locations import locations_in, with_locations
from paceline.config.resolve import resolve
from paceline.data.listing.relocation import relocate
from paceline.storage.urls import is_url


def resume(job: Job, folder: RunFolder, pins: Pins) -> tuple[Job, Pins]:
    """The job resolved, and the pins with its locations. A change that would alter the result is refused.

    Whoever can read the files must still compare their contents with the pins.
    """
    if (before := folder.read_job(pins)) is None:
        return resolve(job, None, pins.model.default_optimizer), pins
    before, pins = follow_moves(before, pins, job)
    return resolve(job, before, pins.model.default_optimizer), pins


def follow_moves(before: Job, pins: Pins, now: Job) -> tuple[Job, Pins]:
    """`before` and its pins, with each location of `now` that can be the same thing in another place."""
    places = locations_in(now.model_dump())

    def follow(key: str, old: str) -> str:
        return places[key] if key in places and _can_have_moved(key, old, places[key], before, now) else old

    moved = Job.parse(with_locations(before.model_dump(exclude_none=True), follow))
    listings = {split: relocate(each, before.data, moved.data) for split, each in pins.listings.items()}
    if not all(listings.values()):
        return moved.model_copy(update={"data": before.data}), pins
    return moved, pins.model_copy(update={"listings": listings})


def _can_have_moved(key: str, old: str, new: str, before: Job, now: Job) -> bool:
    if key == "data.tokenizer":
        return old.startswith("/") and new.startswith("/")
    if key.startswith("data.") and key != "data.transform":
        return True
    if (
        not all(each.startswith("/") or is_url(each) for each in (old, new))
        or Path(old).name != Path(new).name
    ):
        return False
    if key != "train.init_from":
        return True
    # Nothing compares the two runs' contents, so another run of the same name must not pass for it.
    beside = (os.path.relpath(*pair) for pair in ((old, before.out), (new, now.out)))
    return len(set(beside)) == 1 or not (is_url(old) or Path(old).exists())
