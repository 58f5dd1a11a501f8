"""Where a run has cut endless data into steps. That depends on time, so the metrics record it."""

from paceline.checkpoint.json_file import Document
from paceline.checkpoint.metrics_log import read_metrics
from paceline.storage.folder import Folder

CUTS = "cuts.json"


class ParentCuts(Document):
    records: tuple[int, ...]


def recorded_cuts(folder: Folder, after_step: int) -> list[int]:
    """How many records each later step had come to, in this run before a rollback, or in its parent."""
    own = [line["records"] for line in read_metrics(folder) if line["step"] > after_step]
    raw = folder.read(CUTS)
    return sorted({*own, *(ParentCuts.load(raw, folder.url(CUTS)).records if raw else ())})
