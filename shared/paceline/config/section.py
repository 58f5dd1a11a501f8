"""What every section of the job file shares: frozen values, and errors in the file's own terms."""

import json
from collections.abc import Mapping
from typing import Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from paceline.base.errors import InputError, suggest

_TYPES = {
    "bool": "true or false",
    "dict": "a table of keys",
    "float": "a number",
    "int": "a whole number",
    "list": "a list",
    "model": "a table of keys",
    "string": "a string",
}


class Section(BaseModel):
    """A table of settings. A validator reports a mistake by raising ValueError with the cause and the fix."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, or raise an InputError with a line for each mistake."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            raise InputError("\n".join(dict.fromkeys(map(_explain, error.errors())))) from None

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for key in values:
            if key not in cls.model_fields and cls.model_config["extra"] == "forbid":
                raise ValueError(f"unknown key {key!r}. {suggest(key, cls.model_fields)}")
        return values

    @field_validator("*", mode="wrap")
    @classmethod
    def _refuse_true_for_one(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        result = validate(value)
        if isinstance(value, bool) and type(result) in (int, float):
            raise ValueError(f"takes a number, not {str(value).lower()}")
        return result


def spell(value: object) -> str:
    """A value much as a job file has it, for a message."""
    return json.dumps(value, ensure_ascii=False, default=str)


def _explain(error: ErrorDetails) -> str:
    # A union adds the name of each member that it tried, such as "list[str]", to the location.
    parts = (str(part) for part in error["loc"] if part not in ("str", "int", "float", "bool"))
    key = ".".join(part for part in parts if part.replace("_", "").isalnum())
    if error["type"] == "missing":
        return f"{key} is missing; add it"
    kind, _, fault = error["type"].partition("_")
    if error["type"] == "value_error":
        problem = error["msg"].removeprefix("Value error, ")
    elif error["type"] == "list_type" and isinstance(error["input"], dict):
        problem = f"should be a list; in a file, head each entry with [[{key}]]"
    elif error["type"] == "string_too_short" and not error["input"]:
        problem = "is empty"
    elif kind in _TYPES and fault in ("type", "parsing", "from_float"):
        problem = f"should be {_TYPES[kind]}, not {error['input']!r}"
    else:
        problem = f"{error['msg'].removeprefix('Input ')}, not {error['input']!r}"
    return f"{key}: {problem}" if key else problem
