"""Texts to ids, as fast as can be shown to be right.

`tokenizers` is the reference. `fastokens` is some fifty times faster, and is used if it loads the
tokenizer and agrees on a probe. It is checked again on a sample of every chunk, and a chunk on which it
disagrees goes to the reference. That choice depends on the chunk alone, so it cannot alter the order.
"""

import logging
import os
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import orjson

from paceline.data.order.shuffle import scramble
from paceline.data.rows import Ragged
from paceline.data.text.digit_splitting import split_at_digits, without_digit_splitting
from paceline.data.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_SAMPLES = 3
_SAMPLE_LENGTH = 400
_LONG_TEXT = 1 << 17
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_]) (?=[^\W\d_])")
PROBE = [
    "The quick brown fox isn't here; it's 3.14159 km away, and they'LL wait 1234567 days.",
    "  two spaces,\ttabs\t\tand\n\n\nnewlines \r\n  def f(x):\n    return x  # trailing  ",
    "Ünïcödé e\u0301 ﬁ Ａ ß İ, 日本語のテキスト、한국어, русский язык, العربية, हिन्दी, ไทย",  # noqa: RUF001
    "👩\u200d👩\u200d👧 🇳🇿 \u00a0\u2028\u200b\ufeff\ufffd \x00\x1b\x7f\x85 \U0010ffff",
    "",
    " ",
    "a" * 300 + "=" * 100,
]


class FastTokenizer(NamedTuple):
    tokenizer: Any
    needs_split_digits: bool


class TokenizerEngine:
    def __init__(self, vocabulary: Vocabulary, *, fast: bool = True, marked: bool = False) -> None:
        """With `marked`, the special tokens that a text spells out become their ids."""
        self._reference = vocabulary.marked_tokenizer if marked else vocabulary.text_tokenizer
        self._is_marked = marked
        self._is_bytes = vocabulary.name == "bytes"
        self._fast: FastTokenizer | None = None
        self._warned = False
        cut = _BETWEEN_WORDS.sub("\0 ", PROBE[0]).split("\0")
        self._can_cut = list(chain.from_iterable(map(vocabulary.encode, cut))) == vocabulary.encode(PROBE[0])
        if fast and not self._is_bytes:
            self._fast = load_fastokens(vocabulary, marked=marked)
            markers = " a".join(each.content for each in self._reference.get_added_tokens_decoder().values())
            if self._fast is not None and not self._agrees([*PROBE, markers[:2000]]):
                log.info("fastokens gives other ids for %s, so tokenizers is used", vocabulary.name)
                self._fast = None

    @property
    def name(self) -> str:
        return "bytes" if self._is_bytes else "tokenizers" if self._fast is None else "fastokens"

    def encode(self, texts: list[str], seed: int = 0) -> Ragged:
        """The ids of each text, with no special tokens. `seed` picks the sample."""
        if self._is_bytes or not texts:
            encoded = list(map(str.encode, texts))
            lengths = np.array(list(map(len, encoded)), np.int64)
            return Ragged.of(np.frombuffer(b"".join(encoded), np.uint8), lengths)
        if self._fast is not None:
            if self._agrees(_sample(texts, seed)) and (ids := self._encode_fast(texts)) is not None:
                return ids
            if not self._warned:
                self._warned = True
                log.warning(
                    "fastokens failed its check on a chunk, which tokenizers encoded instead; "
                    'set tokenizer_engine = "tokenizers" to use that throughout'
                )
        return self._encode_reference(texts)

    def _agrees(self, texts: list[str]) -> bool:
        fast = self._encode_fast(texts)
        # One by one, since a batch would wake the library's thread pool.
        expected = [self._reference.encode(text, add_special_tokens=False).ids for text in texts]
        return fast is not None and [fast[i : i + 1].values.tolist() for i in range(len(texts))] == expected

    def _encode_fast(self, texts: list[str]) -> Ragged | None:
        assert self._fast
        pieces, firsts = split_at_digits(texts) if self._fast.needs_split_digits else (texts, slice(None))
        try:
            ids, offsets = self._fast.tokenizer.encode_batch_flat(
                pieces, split_special_tokens=not self._is_marked
            )
        except (ValueError, RuntimeError):
            return None
        return Ragged(np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<u8").astype(np.int64)[firsts])

    def _encode_reference(self, texts: list[str]) -> Ragged:
        """The library needs some hundred bytes for each character, so long texts go in parts."""
        arrays: list[Any] = []
        lengths = np.zeros(len(texts), np.int64)
        for owners, parts in self._groups(texts):
            encodings = self._reference.encode_batch_fast(parts, add_special_tokens=False)
            ids = [encoding.ids for encoding in encodings]
            arrays.append(np.fromiter(chain.from_iterable(ids), np.uint32))
            np.add.at(lengths, owners, list(map(len, ids)))
        return Ragged.of(np.concatenate(arrays), lengths)

    def _groups(self, texts: list[str]) -> Iterator[tuple[list[int], list[str]]]:
        owners: list[int] = []
        parts: list[str] = []
        size = 0
        for index, text in enumerate(texts):
            for part in _cut_between_words(text) if self._can_cut and len(text) > _LONG_TEXT else (text,):
                if size > 8 * _LONG_TEXT:
                    yield owners, parts
                    owners, parts, size = [], [], 0
                owners.append(index)
                parts.append(part)
                size += len(part)
        yield owners, parts


def load_fastokens(vocabulary: Vocabulary, *, marked: bool = False) -> FastTokenizer | None:
    """Its tokenizer for this vocabulary, as yet unchecked, or None if it refuses that."""
    # More threads gain little, spin while they wait, and do not survive the fork of a DataLoader's worker.
    os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
    import fastokens

    # The post-processor only adds special tokens, and some kinds of it would be refused.
    spec: Any = {**orjson.loads(vocabulary.text_tokenizer.to_str()), "post_processor": None}
    if not marked and all(token["special"] for token in spec["added_tokens"]):
        spec["added_tokens"] = []  # They stay text anyway, and looking for them takes a tenth of the time.
    quicker = without_digit_splitting(spec)
    try:
        return FastTokenizer(
            fastokens.Tokenizer.from_json_str(orjson.dumps(quicker or spec).decode()), bool(quicker)
        )
    except (ValueError, RuntimeError) as error:
        log.info("fastokens does not load %s (%s), so tokenizers is used", vocabulary.name, error)
        return None


def _sample(texts: list[str], seed: int) -> list[str]:
    sample = []
    for draw in scramble(seed, np.arange(_SAMPLES)).tolist():
        text = texts[draw % len(texts)]
        start = (draw >> 32) % max(len(text) - _SAMPLE_LENGTH, 1)
        sample.append(text[start : start + _SAMPLE_LENGTH])
    return sample


def _cut_between_words(text: str) -> Iterator[str]:
    start = 0
    while space := _BETWEEN_WORDS.search(text, start + _LONG_TEXT):
        yield text[start : space.start()]
        start = space.start()
    yield text[start:]
