"""The `[data]` keys that only tables have."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from paceline.config.section import Section

Column = str | NonNegativeInt
"""A name or, in a file with no header, a number from 0."""

FEATURE_KEYS = ("numeric", "categorical", "multi_valued")

MOST_FIELDS = 256
_CRITEO_NUMERIC = [f"I{number}" for number in range(1, 14)]
_CRITEO_CATEGORICAL = [f"C{number}" for number in range(1, 27)]
_CRITEO_FILE = {
    "quoting": False,
    "header": False,
    "columns": ["label", *_CRITEO_NUMERIC, *_CRITEO_CATEGORICAL],
    "label": "label",
}


def field_columns(count: int) -> list[str | int]:
    return [f"field{number}" for number in range(count)]


class TableKeys(Section):
    """Which columns make a row, and how their cells are read."""

    label: Column | None = None
    further_labels: list[Column] | None = None
    """Where `label` was given as a list, all but its first."""
    weight_column: Column | None = None
    positive: list[str | bool | int] | None = None
    """The labels that become 1, where all others become 0. Without it, a label is a number."""
    negative: list[str | bool | int] | None = None
    """With `positive`, the labels that become 0. A row with any other is then a bad record."""
    numeric: list[Column] = Field(default_factory=list)
    numeric_transform: Literal["log1p", "none"] = "log1p"
    decimal: Literal[".", ","] = "."
    categorical: list[Column] = Field(default_factory=list)
    multi_valued: list[Column] = Field(default_factory=list)
    """Categorical columns with any number of values in a cell. `categorical` may list them too."""
    separator: Annotated[str, Field(min_length=1)] = "|"
    shared_keys: dict[str, Column] | None = None
    """By column, another whose keys its values get."""
    sequences: dict[str, PositiveInt] | None = None
    """Multi-valued columns that a batch also has in order, with how many of their last values."""
    fields: NonNegativeInt | None = None
    """How many fields a row of libsvm or libffm has. With 0, its features are one bag."""

    @property
    def label_columns(self) -> list[str | int]:
        return [] if self.label is None else [self.label, *(self.further_labels or ())]

    @property
    def target_columns(self) -> list[str | int]:
        """What a record starts with: its labels, and its weight."""
        return self.label_columns + ([] if self.weight_column is None else [self.weight_column])

    def key_column(self, column: str | int) -> str | int:
        return (self.shared_keys or {}).get(str(column), column)

    @property
    def single_valued(self) -> list[str | int]:
        """The columns of a batch's `keys`."""
        return [column for column in self.categorical if column not in self.multi_valued]

    @field_validator("positive", "negative", *FEATURE_KEYS, mode="before")
    @classmethod
    def _take_one_as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | int) else value

    @model_validator(mode="before")
    @classmethod
    def _spell_out_layouts(cls, values: Any) -> Any:
        """Criteo's and libsvm's columns need no naming."""
        if not isinstance(values, dict) or values.get("kind") != "table":
            return values
        if isinstance(labels := values.get("label"), list) and labels:
            values = values | {"label": labels[0], "further_labels": labels[1:] or None}
        if isinstance(fields := values.get("fields"), int) and 0 < fields <= MOST_FIELDS:
            values = (
                {"label": "label", "file_type": "libsvm"} | values | {"multi_valued": field_columns(fields)}
            )
        named = any(values.get(key) for key in FEATURE_KEYS)
        file_type = str(values.get("file_type") or "").lower()
        if file_type == "criteo":
            features = {} if named else {"numeric": _CRITEO_NUMERIC, "categorical": _CRITEO_CATEGORICAL}
            return {**_CRITEO_FILE, **values, **features, "file_type": "tsv"}
        if not named and (file_type in ("libsvm", "svm", "svmlight", "libffm", "ffm") or not file_type):
            return {"label": "label", **values, "multi_valued": ["features"], "file_type": "libsvm"}
        if not named:
            raise ValueError("a table needs columns; list them in numeric, categorical or multi_valued")
        return values

    @model_validator(mode="after")
    def _check_table_keys(self) -> Self:
        for key in FEATURE_KEYS:
            columns = getattr(self, key)
            for label in (each for each in self.label_columns if each in columns):
                raise ValueError(f"{label!r} is the label, so the model must not see it in {key}")
            if twice := [column for column in columns if columns.count(column) > 1]:
                raise ValueError(f"{key} lists {twice[0]!r} twice")
        keyed = set(map(str, (*self.categorical, *self.multi_valued)))
        for column, other in (self.shared_keys or {}).items():
            if column not in keyed or str(other) not in keyed or str(other) in (self.shared_keys or {}):
                raise ValueError(
                    f"shared_keys: {column} and {other} must be categorical or multi_valued, "
                    f"and {other} must have keys of its own"
                )
        for column in sorted((self.sequences or {}).keys() - set(map(str, self.multi_valued))):
            raise ValueError(f"sequences: list {column!r} in multi_valued too")
        if (self.fields or 0) > MOST_FIELDS:
            raise ValueError(f"fields is at most {MOST_FIELDS}")
        if self.positive is not None and self.label is None:
            raise ValueError("positive picks among labels; set label too")
        if self.negative is not None and self.positive is None:
            raise ValueError("negative goes with positive; set that too")
        return self
