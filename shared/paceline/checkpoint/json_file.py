"""The JSON files of a run folder. Each states the version of its format."""

import json
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict

from paceline.base.errors import InputError


class DamagedDocument(InputError):
    pass


class Document(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    FORMAT: ClassVar[int] = 1
    IS_EXPENDABLE: ClassVar[bool] = False
    """Whether a run can go on without it. Such a file is not synced, so a power cut may leave it damaged."""

    def dump(self) -> bytes:
        return json.dumps({"format": self.FORMAT, **self.model_dump(mode="json")}, indent=1).encode() + b"\n"

    @classmethod
    def load(cls, raw: bytes, where: str) -> Self:
        try:
            fields = json.loads(raw)
            if fields["format"] <= cls.FORMAT:
                return cls.model_validate(fields)
        except (ValueError, TypeError, KeyError):
            raise DamagedDocument(
                f"{where} is damaged; restore it from a copy, or use a new run folder"
            ) from None
        raise InputError(f"{where} has format {fields['format']}, from a newer Paceline; upgrade to open it")
