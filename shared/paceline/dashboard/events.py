"""marks.json: a run's events, such as checkpoints, kills and joins, in order."""

from pydantic import BaseModel

from paceline.base.events import EventKind
from paceline.checkpoint.json_file import Document
from paceline.checkpoint.run_folder import RUN_EVENTS, RunFolder


class RunEvent(BaseModel):
    kind: EventKind
    time: float
    step: int
    text: str
    member: str | None = None


class RunEvents(Document):
    IS_EXPENDABLE = True

    marks: tuple[RunEvent, ...] = ()


def read_events(folder: RunFolder) -> RunEvents:
    return folder.read(RunEvents, RUN_EVENTS) or RunEvents()
