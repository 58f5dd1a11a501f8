"""The `[data]` keys that describe one source: where its records lie, and how its files are written.

Every key here is None until it is set, so that an entry of a mix can inherit the ones that it leaves out.
"""

import codecs
import datetime
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from paceline.config.data_presets import PRESETS, preset_name
from paceline.config.data_text import TextSourceKeys
from paceline.storage.urls import anchor, is_url

Split = Literal["train", "validation", "test"]
HELD_OUT: tuple[Split, ...] = ("validation", "test")
Locations = str | list[str]
Fraction = Annotated[float, Field(gt=0, lt=1, strict=True)]

LOCATION_KEYS = ("path", "validation", "test")
ORIGIN_KEYS = ("path", "preset", "dataset")
_SPLIT_NAME_KEYS = ("split", "validation_split", "test_split")
SPLIT_KEYS = ("split_column", *_SPLIT_NAME_KEYS, "validation_from", "test_from")


class SourceConfig(TextSourceKeys):
    path: Locations | None = None
    """Files, folders, globs or URLs: one, a list, or a comma list."""
    validation: Locations | Fraction | None = None
    """Like `path`, or the fraction of its records to hold out."""
    test: Locations | Fraction | None = None

    split_column: Literal[False] | str | NonNegativeInt | None = None
    """By default, one that plainly names splits. False is none."""
    validation_from: int | float | str | None = None
    test_from: int | float | str | None = None
    """The least number or time in `split_column` that a record of that split has."""
    preset: str | None = None
    dataset: str | None = None
    """A dataset repository on the Hugging Face Hub."""
    subset: str | None = None
    revision: str | None = None
    split: str | None = None
    """The repository's split to train on, or its name in `split_column`."""
    validation_split: str | None = None
    test_split: str | None = None

    source_options: dict[str, JsonValue] | None = None
    """What a `Source` class that `path` names gets as `self.options`."""
    file_type: str | None = None
    encoding: str | None = None
    delimiter: Annotated[str, Field(min_length=1, pattern=r'^[^\r\n"]+$')] | None = None
    quoting: bool | None = None
    escape: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """What stands before a quote or a delimiter that is part of a field."""
    header: bool | None = None
    columns: list[str] | None = None
    """Names for the columns of a file that has no header."""
    sheet: str | None = None
    records_key: str | None = None
    """In a JSON file that is one object, the key of the list of records."""

    max_samples: PositiveInt | None = None
    """Use only the first so many records of each split, in file order."""
    max_record_bytes: PositiveInt | None = None

    def locations(self, split: Split) -> list[str]:
        """The files named for `split`. A held-out fraction lies in the training files."""
        named = self.path if split == "train" or self.held_out(split) else getattr(self, split)
        return [named] if isinstance(named, str) else list(named or ())

    @property
    def has_split_column(self) -> bool:
        return self.split_column is not None and self.split_column is not False

    @property
    def splits_by_name(self) -> bool:
        """Whether `split_column` holds the names of splits, and not numbers or times."""
        return self.has_split_column and self.validation_from is None and self.test_from is None

    def stored_split(self, split: Split) -> Split:
        """The split in whose files its records lie."""
        return "train" if self.held_out(split) else split

    def held_out(self, split: Split) -> float:
        """The share of the training files' records. By `split_column` it is only a guess."""
        if split != "train" and self.has_split_column:
            return 0.1 * (getattr(self, f"{split}_from") is not None or bool(getattr(self, f"{split}_split")))
        fraction = None if split == "train" else getattr(self, split)
        return fraction if isinstance(fraction, float) else 0.0

    def has_split(self, split: Split) -> bool:
        if (
            split == "train"
            or getattr(self, split)
            or getattr(self, f"{split}_split")
            or self.held_out(split)
        ):
            return True
        return self.preset is not None and split in PRESETS[self.preset].files

    def anchored(self, folder: Path) -> Self:
        """These settings with relative paths made absolute, starting at `folder`."""
        named = {key: getattr(self, key) for key in LOCATION_KEYS}
        update = {key: _anchor(each, folder) for key, each in named.items() if isinstance(each, str | list)}
        return self.model_copy(update=update)

    @field_validator(*LOCATION_KEYS, mode="before")
    @classmethod
    def _check_locations(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, int | float) and info.field_name == "path":
            raise ValueError(f"should name a file, a folder, a glob or a URL, not {value!r}")
        if isinstance(value, str) and info.field_name != "path" and re.fullmatch(r"0?\.\d+|[\d.]+ ?%", value):
            raise ValueError(f"write a share of the records as a number, such as 0.1, not as {value!r}")
        if isinstance(value, int | float):
            if not 0 < value < 1:
                raise ValueError(f"should name files, or be a fraction between 0 and 1, not {value!r}")
            return value
        if value in ("", []):
            raise ValueError("is empty; name a file, a folder, a glob or a URL")
        if isinstance(value, list | tuple):
            return [_spell(item) for item in value]
        return _spell(value)

    @field_validator("validation_from", "test_from", mode="before")
    @classmethod
    def _spell_time(cls, value: Any) -> Any:
        return value.isoformat() if isinstance(value, datetime.date) else value

    @field_validator("split_column", mode="wrap")
    @classmethod
    def _keep_column_0(cls, value: Any, check: ValidatorFunctionWrapHandler) -> Any:
        """`Literal[False]` would take it, since it equals False."""
        return value if type(value) is int and value == 0 else check(value)

    @field_validator("preset")
    @classmethod
    def _check_preset(cls, name: str | None) -> str | None:
        return name and preset_name(name)

    @field_validator("delimiter")
    @classmethod
    def _spell_delimiter(cls, delimiter: str | None) -> str | None:
        """As other tools have it typed."""
        return {r"\t": "\t", r"\s+": " "}.get(delimiter or "", delimiter)

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")  # Unlike `lookup`, this refuses codecs such as hex.
            return name and codecs.lookup(name).name
        except LookupError:
            raise ValueError(f'{name!r} is not an encoding; try "utf-8" or "cp1252"') from None

    @model_validator(mode="after")
    def _check_origin(self) -> Self:
        if len(named := [key for key in ORIGIN_KEYS if getattr(self, key)]) > 1:
            raise ValueError(f"{' and '.join(named)} are both set; keep one, or make each an entry of `mix`")
        for key in ("subset", "revision", *(() if self.has_split_column else _SPLIT_NAME_KEYS)):
            if self.path and getattr(self, key):
                way = ", or set split_column" * (key in _SPLIT_NAME_KEYS)
                raise ValueError(f"{key} applies to a hub `dataset`, not to `path`; remove it{way}")
        by_value = [split for split in HELD_OUT if getattr(self, f"{split}_from") is not None]
        if by_value and not self.has_split_column:
            raise ValueError("split_column goes with validation_from or test_from; set both")
        if by_value and (self.validation_split or self.test_split or (self.split and self.path)):
            raise ValueError(
                "split_column holds either names of splits, or numbers or times; keep one kind of key"
            )
        if self.has_split_column and any(
            isinstance(getattr(self, each), float) or (self.held_out(each) and getattr(self, each))
            for each in HELD_OUT
        ):
            raise ValueError("split_column takes the place of validation and test; keep one way to hold out")
        if self.held_out("validation") + self.held_out("test") >= 1:
            raise ValueError("validation and test hold out every record; lower them")
        return self


class MixEntry(SourceConfig):
    name: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    """In reports and figures. Defaults to the end of its path."""
    weight: Annotated[float, Field(ge=0)] = 1.0
    """This source's share of the records or the tokens, relative to the other entries' weights."""

    @model_validator(mode="after")
    def _check_has_origin(self) -> Self:
        if not any(getattr(self, key) for key in ORIGIN_KEYS):
            raise ValueError("an entry of the mix needs a path, a preset or a dataset")
        return self


def _spell(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _anchor(named: Locations, folder: Path) -> Locations:
    items = [named] if isinstance(named, str) else named
    anchored = [anchor(part, folder) for item in items for part in _split_commas(item, folder)]
    return anchored[0] if isinstance(named, str) and len(anchored) == 1 else anchored


def _split_commas(item: str, folder: Path) -> list[str]:
    """A comma separates locations, unless it is part of a URL or of a name that exists."""
    parts = [part.strip() for part in item.split(",") if part.strip()]
    if is_url(parts[0] if parts else item):
        return parts if all(map(is_url, parts)) else [item]
    path = Path(anchor(item, folder))
    named_with_comma = [place for place in (path, *path.parents) if "," in place.name]
    return [item] if "," not in item or (named_with_comma and named_with_comma[0].exists()) else parts
