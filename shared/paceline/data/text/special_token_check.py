"""Refuses text that is full of special tokens, until `special_tokens` says what they are.

Spelt out as characters they decode to look right, and the model never sees the tokens themselves.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from statistics import mode

from paceline.base.errors import InputError
from paceline.data.base_kind import Kind
from paceline.data.formats.base import File, Query
from paceline.data.formats.dispatch import read_cells
from paceline.data.records import Cells
from paceline.data.text.cells import texts_of
from paceline.data.text.vocabulary import load_vocabulary
from paceline.storage.urls import is_url

_MOST_FILES = 1024
_MOST_REMOTE_FILES = 8


def check_markers(kind: Kind, query: Query, files: list[File]) -> None:
    """From the start and the middle of each file, or of some files if they are very many."""
    vocabulary, total, example = load_vocabulary(query.config.tokenizer), [], ""
    files = [file for file in files if file.units and file.format != "ids"]
    most = _MOST_REMOTE_FILES if any(is_url(file.path) for file in files) else _MOST_FILES
    for file in files[:: len(files) // most + 1]:
        by_record = [
            [each for each in vocabulary.marker.findall(text) if each != vocabulary.unknown_token]
            for text in _sample(kind, replace(query, download=False), file)
        ]
        total += by_record
        if sum(map(len, by_record)) >= 10 and sum(map(bool, by_record)) >= 0.05 * len(by_record):
            raise _refusal(file.path, by_record)
        example = example or (file.path if any(by_record) else "")
    marked = sum(map(bool, total))
    if (sum(map(len, total)) > 2 or marked > 1) and marked >= 0.2 * len(total):
        raise _refusal(example, total)


def _sample(kind: Kind, query: Query, file: File) -> Iterator[str]:
    for unit in sorted({0, 0 if is_url(file.path) else file.units // 2}):
        with suppress(InputError):  # Reading says what is wrong, once it gets there.
            for cells in islice(read_cells(query, file, unit), 1):
                first = Cells(cells.places[:200], [column[:200] for column in cells.columns])
                yield from ("\n".join(texts_of(each)) for each in kind.records(first, query, file).records)


def _refusal(path: str, by_record: list[list[str]]) -> InputError:
    return InputError(
        f"{path} spells out special tokens, such as {mode(chain(*by_record))}, "
        f"in {sum(map(bool, by_record)):,} of {len(by_record):,} records sampled. "
        'Set special_tokens = "ids" if they are the tokenizer\'s own, '
        'as in text that went through a template, or "text" if they are only characters.'
    )
