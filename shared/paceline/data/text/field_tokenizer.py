"""A text or a pair of texts as one input, framed and cut as `tokenizer(…, truncation=True)` does it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from paceline.config.data import DataConfig
from paceline.data.rows import Ragged
from paceline.data.text.vocabulary import load_vocabulary


class EncodedFields(NamedTuple):
    ids: Ragged
    type_ids: Ragged
    cut: int
    """How many were too long."""


class FieldTokenizer:
    def __init__(self, config: DataConfig) -> None:
        self._config, self.vocabulary = config, load_vocabulary(config.tokenizer)
        self.pad_id = self.vocabulary.pad_id
        self.pin = {"tokenizer": config.tokenizer, "digest": self.vocabulary.digest}

    def encode(self, fields: Sequence[Sequence[str]], marked: Sequence[bool] = ()) -> EncodedFields:
        """`marked` says of each whether the special tokens that it spells out are ids."""
        tokenizers = [self._marked if each else self._plain for each in marked or [False] * len(fields)]
        encodings = [tokenizer.encode(*texts) for tokenizer, texts in zip(tokenizers, fields, strict=True)]
        return EncodedFields(
            Ragged.from_rows([each.ids for each in encodings], np.uint32),
            Ragged.from_rows([each.type_ids for each in encodings], np.uint8),
            sum(bool(each.overflowing) for each in encodings),
        )

    @cached_property
    def _plain(self) -> Any:
        return self._cutting(self.vocabulary.text_tokenizer)

    @cached_property
    def _marked(self) -> Any:
        return self._cutting(self.vocabulary.marked_tokenizer)

    def _cutting(self, tokenizer: Any) -> Any:
        copy = Tokenizer.from_str(tokenizer.to_str())
        copy.encode_special_tokens = tokenizer.encode_special_tokens
        copy.enable_truncation(self._config.max_length)
        return copy
