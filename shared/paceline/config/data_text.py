"""The `[data]` keys that only text has."""

import re
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from paceline.config.section import Section

PROMPT_FIELD = re.compile(r"\{(\w[\w. -]*)\}")


class TextSourceKeys(Section):
    """How one source holds its text. A mix's entries may each set these."""

    text_column: str | NonNegativeInt | None = None
    """Defaults to "text". A number counts columns from 0."""
    messages_column: str | None = None
    prompt_column: str | None = None
    completion_column: str | None = None
    chosen_column: str | None = None
    rejected_column: str | None = None
    second_text_column: str | NonNegativeInt | None = None
    """For a pair of texts that is one input, as in entailment."""
    prompt_format: str | None = None
    """A pair's prompt, with columns in braces. It takes the place of the chat template."""
    documents: Literal["paragraph", "line", "file", "end_of_text"] | None = None
    """What a record of a plain text file is. Defaults to what lies between markers, or else blank lines."""
    special_tokens: Literal["text", "ids"] | None = None
    """What the special tokens that records spell out become. Unset, a few are text, and many an error."""
    token_dtype: Literal["uint8", "uint16", "int16", "uint32", "int32", "int64"] | None = None
    min_length: NonNegativeInt | None = None
    """The fewest characters of a document, not counting white space around it. Defaults to 1."""

    @property
    def has_responses(self) -> bool:
        return any(
            each is not None for each in (self.messages_column, self.prompt_column, self.chosen_column)
        )

    @property
    def prompt_fields(self) -> list[str]:
        """The names in `prompt_format`, each once."""
        return list(dict.fromkeys(PROMPT_FIELD.findall(self.prompt_format or "")))

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        if self.prompt_format is not None and not {"prompt", self.prompt_column} & set(self.prompt_fields):
            raise ValueError("prompt_format should hold {prompt}, which stands for prompt_column")
        if (self.chosen_column is None) != (self.rejected_column is None):
            raise ValueError("chosen_column and rejected_column go together; set both")
        if self.chosen_column and (
            self.completion_column or self.messages_column or self.text_column is not None
        ):
            raise ValueError("beside chosen_column, only prompt_column may be set")
        if self.second_text_column is not None and self.has_responses:
            raise ValueError("second_text_column goes with text_column")
        if (self.prompt_column is None) != (self.completion_column is None) and not self.chosen_column:
            raise ValueError("prompt_column and completion_column go together; set both")
        if sum(key is not None for key in (self.text_column, self.messages_column, self.prompt_column)) > 1:
            raise ValueError("set only one of text_column, messages_column and prompt_column")
        return self


class TextKeys(Section):
    """How text becomes rows."""

    tokenizer: str | None = None
    """A hub id, a tokenizer.json or its folder, or "bytes", which is also the default."""
    tokenizer_engine: Literal["auto", "tokenizers"] = "auto"
    max_length: int = Field(default=512, ge=2)
    packing: Literal["best_fit", "concat", "pad"] = "best_fit"


COLUMN_KEYS = (
    "text_column",
    "messages_column",
    "prompt_column",
    "completion_column",
    "prompt_format",
    "chosen_column",
    "rejected_column",
    "second_text_column",
)
