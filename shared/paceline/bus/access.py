"""What it takes to join a job: its Redis, id and secret. None reaches argv, a log or the run folder."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from paceline.base.errors import InputError
from paceline.base.url_secrets import add_secrets, known_secrets
from paceline.bus.bus import Bus

DEFAULT_JOB_ID = "default"


@dataclass(frozen=True)
class Access:
    redis_url: str = field(repr=False)
    job_id: str
    secret: str | None = field(default=None, repr=False)

    @classmethod
    def from_environment(cls, job_id: str | None = None) -> Self:
        if not (url := os.environ.get("PACELINE_REDIS_URL")):
            raise InputError(
                "PACELINE_REDIS_URL is not set. Set it to the job's Redis, such as redis://localhost:6379, "
                "or let `paceline run` start one."
            )
        return cls(url, job_id or DEFAULT_JOB_ID, os.environ.get("PACELINE_SECRET") or None)

    @classmethod
    def read(cls, path: Path) -> Self:
        """This process also learns the secrets of the job's URLs."""
        fields = json.loads(path.read_text())
        add_secrets(fields.pop("urls", {}))
        return cls(**fields)

    def write(self, path: Path) -> None:
        path.touch(mode=0o600)
        path.write_text(json.dumps(asdict(self) | {"urls": known_secrets()}))

    def environment(self) -> dict[str, str]:
        return {"PACELINE_REDIS_URL": self.redis_url, "PACELINE_SECRET": self.secret or ""}

    def bus(self) -> Bus:
        return Bus(self.redis_url, self.job_id)
