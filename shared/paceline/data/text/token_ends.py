"""The ids of rendered conversations, and where in the text each token ends.

`fastokens` gives no offsets. But a token of a byte-level vocabulary always begins the same number of
characters, so the ends are a running sum.
"""

import unicodedata
from collections.abc import Callable

import numpy as np
from tokenizers import decoders, normalizers

from paceline.data.rows import NumpyArray
from paceline.data.text.tokenizer_engine import PROBE, TokenizerEngine
from paceline.data.text.vocabulary import Vocabulary

Tokens = tuple[NumpyArray, NumpyArray]
"""Ids, and the offset at which each ends."""

_WITHOUT_CONTINUATIONS = dict.fromkeys([*range(0xA1, 0xC0), *range(0x122, 0x144)])
"""The characters by which such a vocabulary spells the bytes 0x80 to 0xBF."""


class TokenEnds:
    def __init__(self, vocabulary: Vocabulary, reference: Callable[[str], Tokens], *, fast: bool) -> None:
        self._reference = reference
        self._engine: TokenizerEngine | None = None
        tokenizer = vocabulary.tokenizer
        keeps_text = isinstance(tokenizer.normalizer, normalizers.NFC | None)
        if fast and keeps_text and isinstance(tokenizer.decoder, decoders.ByteLevel):
            self._characters = _characters_by_id(vocabulary)
            self._engine = TokenizerEngine(vocabulary, marked=True)
            if self._engine.name != "fastokens" or not self._agrees([*PROBE, *vocabulary.markers.values()]):
                self._engine = None

    def encode(self, texts: list[str], seed: int = 0) -> list[Tokens]:
        if self._engine is None or not texts:
            return list(map(self._reference, texts))
        encoded, tokens = self._engine.encode(texts, seed), []
        for text, ids in zip(texts, np.split(encoded.values, encoded.offsets[1:-1]), strict=True):
            ends = self._characters.take(ids).cumsum()
            is_whole = len(ends) and ends[-1] == len(text) and unicodedata.is_normalized("NFC", text)
            tokens.append((ids, ends) if is_whole else self._reference(text))
        return tokens

    def _agrees(self, texts: list[str]) -> bool:
        """Some tokenizers leave spaces out of their offsets."""
        pairs = zip(self.encode(texts), map(self._reference, texts), strict=True)
        return all(np.array_equal(ours, theirs) for ours, theirs in pairs)


def _characters_by_id(vocabulary: Vocabulary) -> NumpyArray:
    characters = np.zeros(vocabulary.size, np.int64)
    pieces = vocabulary.tokenizer.get_vocab()
    characters[list(pieces.values())] = [len(piece.translate(_WITHOUT_CONTINUATIONS)) for piece in pieces]
    for token_id, token in vocabulary.tokenizer.get_added_tokens_decoder().items():
        characters[token_id] = len(token.content)
    return characters
