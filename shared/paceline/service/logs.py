"""One log format for every process, as text or as JSON. It starts with the time, so logs can be merged."""

import json
import logging
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from paceline.base.errors import InputError
from paceline.base.terminal import printable
from paceline.base.url_secrets import redact
from paceline.service import spans

LogFormat = Literal["text", "json"]
LOG_FORMAT = "PACELINE_LOG_FORMAT"


class Warnings(logging.Formatter):
    """For a command that keeps no log."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(redact(super().format(record)))


class _Lines(logging.Formatter):
    def __init__(self, service: str, member: str, form: LogFormat) -> None:
        super().__init__()
        self._service, self._member, self._form = service, member, form

    def format(self, record: logging.LogRecord) -> str:
        message, step = redact(super().format(record)), getattr(record, "step", spans.current_step())
        if self._form == "text":
            is_named = self._member.startswith(self._service)
            who = self._member if is_named else f"{self._service}/{self._member}"
            when = "" if step is None else f" step={step}"
            return printable(f"{self.formatTime(record)} {who}{when} {record.levelname} {message}")
        return json.dumps(
            {
                "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
                "level": record.levelname,
                "service": self._service,
                "member": self._member,
                "step": step,
                "message": message,
            }
        )


def log_format_in(environment: Mapping[str, str]) -> LogFormat:
    """For the launcher, which has no flag for it."""
    if (form := environment.get(LOG_FORMAT, "text")) not in ("text", "json"):
        raise InputError(f'{LOG_FORMAT} is {form!r}; set it to "text" or "json"')
    return "json" if form == "json" else "text"


def start_logging(service: str, member: str, file: Path | None = None, form: LogFormat = "text") -> None:
    """To standard error, or to a file."""
    logging.raiseExceptions = False  # A full disk must not end a process by way of its log.
    logging.basicConfig(filename=file, force=True)
    logging.getLogger().handlers[0].setFormatter(_Lines(service, member, form))
    logging.captureWarnings(form == "json")
    for package in ("paceline", f"paceline_{service}"):
        logging.getLogger(package).setLevel(logging.INFO)
