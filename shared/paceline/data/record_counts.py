"""What the data held: how many records, which were bad, and what else a kind counts."""

import copy
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from paceline.base.errors import InputError
from paceline.base.events import warn
from paceline.base.terminal import printable
from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.data.line_numbers import Origin
from paceline.data.records import NOT_UTF8, Bad

log = logging.getLogger(__name__)

FAULTS_KEPT = 10
MIX_FIGURES = {"mix:": "mix_shares", "tokens:": "token_shares", "passes:": "passes"}
"""By what their counts start with, which the source's name follows."""
ONE_PASS = 10**9

_USUAL_BAD_SHARE = 0.05
_BAD_SHARE_BY_ENCODING = 0.001

_MANY = 10
_OTHER_ENCODING = "encoding:other"


@dataclass(frozen=True)
class RecordCounts:
    """A record is counted only the first time that it is read."""

    records: int = 0
    """Bad ones included."""
    skipped: int = 0
    faults: list[Json] = field(default_factory=list)
    """The first bad records: `file`, `reason`, and a place such as `line`."""
    counts: dict[str, int] = field(default_factory=dict)
    causes: dict[str, int] = field(default_factory=dict)
    """The bad records by `cause_of` their reasons."""
    row_tokens: list[int] = field(default_factory=list)
    """For one chunk of a mix by tokens, how many each row has."""

    def __add__(self, other: Self) -> "RecordCounts":
        counts, causes = Counter(self.counts), Counter(self.causes)
        counts.update(other.counts)
        causes.update(other.causes)
        faults, commonest = (self.faults + other.faults)[:FAULTS_KEPT], dict(causes.most_common(FAULTS_KEPT))
        records, skipped = self.records + other.records, self.skipped + other.skipped
        return RecordCounts(
            records, skipped, faults, dict(counts), commonest, self.row_tokens + other.row_tokens
        )

    @staticmethod
    def fits(fields: Json) -> bool:
        """Whether `RecordCounts(**fields)` is sound, for fields that came in a message."""
        empty = vars(RecordCounts())
        return all(key in empty and type(value) is type(empty[key]) for key, value in fields.items())

    def to_json(self) -> Json:
        return {key: value for key, value in vars(self).items() if value or key != "row_tokens"}

    @property
    def of_mix(self) -> dict[str, int]:
        """Unlike the rest, these go on counting after the first epoch."""
        return {key: count for key, count in self.counts.items() if key.startswith(tuple(MIX_FIGURES))}

    def report(self) -> Json:
        """The parts worth a reader's time, for summary.json."""
        report: Json = {key: count for key, count in self.counts.items() if count and ":" not in key}
        for prefix, figure in MIX_FIGURES.items():
            own = {key.removeprefix(prefix): n for key, n in self.counts.items() if key.startswith(prefix)}
            if own and (total := ONE_PASS if figure == "passes" else sum(own.values())):
                report[figure] = {name: round(count / total, 4) for name, count in own.items()}
        if self.faults:
            report["bad_records"] = self.faults
        return report

    def full_report(self) -> Json:
        """For `Loader.report` and `Dataset.report`."""
        return copy.deepcopy({"records": self.records, "skipped_records": self.skipped, **self.report()})


def report_faults(counts: RecordCounts, on_bad_record: str) -> None:
    """Warn of the bad records, or stop at the first."""
    if counts.faults and on_bad_record == "stop":
        fix = 'Mend it, or set on_bad_record = "skip".'
        raise InputError(f"bad record in {describe_fault(counts.faults[0])}. {fix}")
    for fault in counts.faults:
        warn(f"skipping a bad record in {describe_fault(fault)}", log)
    if more := counts.skipped - len(counts.faults):
        warn(f"skipping {more} more bad records", log)


def count_bad(bad: Sequence[tuple[Origin, int, str]], cache_dir: str | None) -> RecordCounts:
    """Of bad records, each with its file, its place and its reason."""
    faults = [origin.fault(place, reason, cache_dir) for origin, place, reason in bad[:FAULTS_KEPT]]
    causes = Counter(cause_of(reason) for _, _, reason in bad).most_common(FAULTS_KEPT)
    return RecordCounts(skipped=len(bad), faults=faults, causes=dict(causes))


def cause_of(reason: str) -> str:
    """A reason less what is particular to one record: its name, its value and its numbers."""
    general = re.split(r"(?<= holds) | \(|;", reason)[0].rpartition(": ")[2]
    return re.sub(r"(?<= )[\d,]+", "N", general)[:80]


def count_other_encoding(records: list[Any]) -> RecordCounts:
    """Of records of one file, those that are not UTF-8 where nothing else shows that the file is."""
    count = sum(record is NOT_UTF8 for record in records)
    is_suspect = count and repr([each for each in records if type(each) is not Bad]).isascii()
    return RecordCounts(counts={_OTHER_ENCODING: count} if is_suspect else {})


def check_mostly_good(counts: RecordCounts, split: str, config: DataConfig) -> None:
    """Damage is rare and various. Many records that are bad for one reason show a wrong setting."""
    if 2 * counts.skipped > counts.records:
        raise InputError(
            f"most of the {split} records are bad ({counts.skipped:,} of {counts.records:,}), so the "
            f"files or the settings are wrong. The first is in {describe_fault(counts.faults[0])}"
        )
    is_suspect = config.max_bad_share is None and (count := counts.counts.get(_OTHER_ENCODING, 0)) >= _MANY
    if is_suspect and not all(each.encoding for each in config.sources("train")):
        raise InputError(
            f"{count:,} {split} records are not UTF-8, and those around them are plain ASCII. Set the "
            'encoding that they were saved in, such as encoding = "cp1252". If they are only damaged, set '
            f"max_bad_share = 0.01. The first bad record is in {describe_fault(counts.faults[0])}"
        )
    for cause, count in counts.causes.items():
        # In most languages that have accents, few records have one.
        usual = _BAD_SHARE_BY_ENCODING if "not UTF-8" in cause else _USUAL_BAD_SHARE
        share = count / counts.records
        is_many = count >= _MANY or (count >= 3 and share > 0.25)
        if is_many and share > (usual if config.max_bad_share is None else config.max_bad_share):
            examples = (describe_fault(each) for each in counts.faults if cause_of(each["reason"]) == cause)
            raise InputError(
                f"{count:,} of {counts.records:,} {split} records are bad for one reason, so a setting is "
                "likely wrong. If they are only damaged, set max_bad_share = 0.5. "
                f"The first: {next(examples, cause)}"
            )


def describe_fault(fault: Json) -> str:
    where = "".join(f", {key} {value}" for key, value in fault.items() if key not in ("file", "reason"))
    return printable(f"{fault['file']}{where}: {fault['reason']}")
