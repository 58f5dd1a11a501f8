"""Token ids in a `.bin` or `.npy` file: one long run of them, or a row for each record.

A run is cut into records after each end of text. A longer document than `max_length` is cut that far from
its start, and from then on at each multiple of it. So a cut follows from the ids just before it, and a
unit can be entered anywhere. A place is the number of a record's first id, or of its row.
"""

import io
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.data.formats.base import File, Query
from paceline.data.formats.spans import read_head
from paceline.data.records import Cells
from paceline.data.rows import NumpyArray

NPY_MAGIC = b"\x93NUMPY"

_HEADERS = {20240520: "<u2", 20240801: "<u4"}
"""llm.c starts its files with 1,024 bytes, of which the first four say this."""
_MOST_IDS = 1 << 19
_RUN_IDS = 1 << 16


class TokenIds:
    def scan(self, file: File, query: Query, unit_bytes: int) -> File:
        from paceline.data.text.vocabulary import load_vocabulary

        if file.compression or file.size is None:
            raise InputError(f"token ids are read in place, so decompress or download {file.path}")
        if query.config.kind != "text" or query.source.has_responses:
            raise InputError(f"{file.path} holds token ids, which have no columns")
        vocabulary = load_vocabulary(query.config.tokenizer) if query.config.tokenizer else None
        head = read_head(file, query)
        if head.startswith(NPY_MAGIC):
            layout = _npy_layout(file, head)
        else:
            layout = _bare_layout(file, head, query, vocabulary.size if vocabulary else _MOST_IDS)
        size = np.dtype(layout["dtype"]).itemsize * (layout["width"] or 1)
        count, rest = divmod(file.size - layout["offset"], size)
        if rest or count != layout.setdefault("count", count):
            raise InputError(f"{file.path} is cut short: it does not end with a whole id or row")
        layout["eos_id"] = vocabulary and vocabulary.eos_id
        units = min(max(1, round(file.size / unit_bytes)), count)
        return replace(file, counts="row" if layout["width"] else "token", units=units, layout=layout)

    def read(self, file: File, query: Query, unit: int, start: int) -> Iterator[Cells]:
        layout, longest = file.layout, query.config.max_length
        dtype, width = np.dtype(layout["dtype"]), layout["width"] or 1
        low, high = (layout["count"] * index // file.units for index in (unit, unit + 1))
        step = max(_RUN_IDS // width, 1)
        with query.open(file) as stream:

            def ids_between(first: int, stop: int) -> NumpyArray:
                stream.seek(layout["offset"] + first * width * dtype.itemsize)
                return np.frombuffer(stream.read((stop - first) * width * dtype.itemsize), dtype)

            for first in range(max(low, start - 1), high, step):
                stop = min(first + step, high)
                if layout["width"]:
                    rows = ids_between(first, stop).reshape(-1, width)
                    yield Cells(np.arange(first, stop) + 1, [list(rows)])
                    continue
                before = max(first - longest - 1, 0)
                ids = ids_between(before, min(stop + longest + 1, layout["count"]))
                starts = _starts(ids, before, layout["eos_id"], longest)
                ours = (first <= before + starts) & (before + starts < stop)
                ends = np.append(starts[1:], len(ids))
                records = [ids[begin:end] for begin, end in zip(starts[ours], ends[ours], strict=True)]
                yield Cells(before + starts[ours] + 1, [records])


def _starts(ids: NumpyArray, first: int, eos_id: int | None, longest: int) -> NumpyArray:
    """The indices at which records start, in ids that start at `first`. Sound from `longest` + 1 on."""
    places = np.arange(len(ids))
    begins = np.concatenate([[first == 0], ids[:-1] == eos_id])
    since = places - np.maximum.accumulate(np.where(begins, places, -2 * longest))
    is_cut = (since == longest) | ((since > longest) & ((first + places) % longest == 0))
    return np.flatnonzero(begins | is_cut)


def _npy_layout(file: File, head: bytes) -> Json:
    stream, npy = io.BytesIO(head), np.lib.format
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read(stream)
    except ValueError as error:
        raise InputError(f"{file.path} is damaged: {error}") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or is_fortran or 0 in shape[1:]:
        raise InputError(
            f"{file.path} holds {dtype} of the shape {list(shape)}; token ids are whole numbers, in one run "
            "or in rows, and in C order"
        )
    return {"dtype": dtype.str, "offset": stream.tell(), "count": shape[0], "width": sum(shape[1:])}


def _bare_layout(file: File, head: bytes, query: Query, ids: int) -> Json:
    """A wide id reads as narrow ones too, with zeros between them. So the widest type that fits is right."""
    layout: Json = {"offset": 0, "width": 0}
    if dtype := _HEADERS.get(int.from_bytes(head[:4], "little")):
        return layout | {"dtype": dtype, "offset": 1024, "count": int.from_bytes(head[8:12], "little")}
    if named := query.source.token_dtype:
        return layout | {"dtype": np.dtype(named).newbyteorder("<").str}

    def largest(size: int) -> int:
        return int(np.frombuffer(head, f"<u{size}", len(head) // size).max(initial=0))

    fitting = [size for size in (8, 4, 2) if not (file.size or 0) % size and largest(size) < ids]
    if not fitting or (fitting[0] > 2 and 0 < largest(2) << 16 < ids):
        raise InputError(
            f"cannot tell that {file.path} holds ids of {query.config.tokenizer or 'a tokenizer'}. "
            'Set `tokenizer` to the one that made it, or token_dtype, such as "uint16".'
        )
    return layout | {"dtype": f"<u{fitting[0]}"}
