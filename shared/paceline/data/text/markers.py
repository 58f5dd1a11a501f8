"""Refuses text that is full of special tokens, until `special_tokens` says what they are.

Spelt out as characters they decode to look right, and the model never sees the tokens themselves.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice

from paceline.base.errors import InputError
from paceline.data.formats.base import File, Query
from paceline.data.records import Block, Cells
from paceline.data.text.cells import texts_of
from paceline.data.units import read_cells
from paceline.data.vocabulary import Vocabulary
from paceline.storage.urls import is_url

_MOST_FILES = 1024
_MOST_REMOTE_FILES = 8

Records = Callable[[Cells, Query, File], Block]


@dataclass
class _Count:
    records: int = 0
    marked: int = 0
    markers: Counter[str] = field(default_factory=Counter)

    def add(self, found: list[str]) -> None:
        self.records += 1
        if found:
            self.marked += 1
            self.markers.update(found)


def check_markers(vocabulary: Vocabulary, query: Query, files: list[File], records: Records) -> None:
    """From the start and the middle of each file, or of some files if they are very many."""
    files = [file for file in files if file.units and file.format != "ids"]
    most = _MOST_REMOTE_FILES if any(is_url(file.path) for file in files) else _MOST_FILES
    total, example = _Count(), ""
    for file in files[:: len(files) // most + 1]:
        count = _Count()
        for text in _sample(replace(query, download=False), file, records):
            found = [each for each in vocabulary.marker.findall(text) if each != vocabulary.unknown_token]
            count.add(found)
            total.add(found)
        if count.markers.total() >= 10 and count.marked >= 0.05 * count.records:
            raise _refusal(file.path, count)
        example = example or (file.path if count.marked else "")
    if (total.markers.total() > 2 or total.marked > 1) and total.marked >= 0.2 * total.records:
        raise _refusal(example, total)


def _sample(query: Query, file: File, records: Records) -> Iterator[str]:
    for unit in sorted({0, 0 if is_url(file.path) else file.units // 2}):
        with suppress(InputError):  # Reading says what is wrong, once it gets there.
            for cells in islice(read_cells(query, file, unit), 1):
                first = Cells(cells.places[:200], [column[:200] for column in cells.columns])
                yield from ("\n".join(texts_of(record)) for record in records(first, query, file).records)


def _refusal(path: str, count: _Count) -> InputError:
    return InputError(
        f"{path} spells out special tokens, such as {count.markers.most_common(1)[0][0]}, "
        f"in {count.marked:,} of {count.records:,} records sampled. "
        'Set special_tokens = "ids" if they are the tokenizer\'s own, '
        'as in text that went through a template, or "text" if they are only characters.'
    )
