"""Some tokenizers first split at each digit. `fastokens` is four times as fast with that done for it."""

import re
from functools import cache
from itertools import chain

import numpy as np
from tokenizers.pre_tokenizers import Digits

from paceline.base.values import Json
from paceline.data.rows import NumpyArray, offsets_of

_EACH_DIGIT = {"type": "Digits", "individual_digits": True}
_PLANE = 1 << 16


def without_digit_splitting(spec: Json) -> Json | None:
    """The tokenizer that gives the same ids for the pieces of `split_at_digits`, if there is one."""
    steps = (spec["pre_tokenizer"] or {}).get("pretokenizers", [])
    if len(steps) != 2 or steps[0] != _EACH_DIGIT or spec["normalizer"]:
        return None
    if any(token["single_word"] or _digit().search(token["content"]) for token in spec["added_tokens"]):
        return None
    return spec | {"pre_tokenizer": steps[1]}


def split_at_digits(texts: list[str]) -> tuple[list[str], NumpyArray]:
    """The pieces, and the index at which each text's begin."""
    pieces = [list(filter(None, _digit().split(text))) for text in texts]
    return list(chain.from_iterable(pieces)), offsets_of(np.array(list(map(len, pieces)), np.int64))


@cache
def _digit() -> re.Pattern[str]:
    """As `tokenizers` knows them. Ranges beyond the first plane are slow to match, and so come last."""
    everything = "".join(map(chr, chain(range(0xD800), range(0xE000, 2 * _PLANE))))
    digits = "".join(piece for piece, _ in Digits().pre_tokenize_str(everything)[1::2])
    likely = "".join(each for each in digits if ord(each) < _PLANE)
    return re.compile(f"([{likely}{chr(_PLANE)}-{chr(2 * _PLANE)}](?<=[{digits}]))")
