"""Rows: what an encoder makes of a chunk, in the narrow form in which it travels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import msgpack
import numpy as np
from numpy.typing import NDArray

NumpyArray = NDArray[Any]
NumpyBatch = dict[str, NumpyArray]


def offsets_of(lengths: NumpyArray) -> NDArray[np.int64]:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: NumpyArray, lengths: NumpyArray) -> NDArray[np.int64]:
    """The indices start, start + 1, ... for each start and length, end to end."""
    offsets = offsets_of(lengths)
    indices: NDArray[np.int64] = np.repeat(starts - offsets[:-1], lengths)
    indices += np.arange(offsets[-1])
    return indices


@dataclass(frozen=True, slots=True)
class Ragged:
    """Rows of varying length: row i is `values[offsets[i]:offsets[i + 1]]`, and `offsets[0]` is 0."""

    values: NumpyArray
    offsets: NDArray[np.int64]

    @classmethod
    def of(cls, values: NumpyArray, lengths: NumpyArray) -> Self:
        return cls(values, offsets_of(lengths))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls.of(np.concatenate([p.values for p in parts]), np.concatenate([p.lengths for p in parts]))

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self.offsets[1:] - self.offsets[:-1]

    def padded(self, filler: NumpyArray | int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """As a matrix that is as wide as the longest row, and a mask that is 1 where it has a value."""
        mask = np.arange(max(self.lengths.max(initial=0), 1)) < self.lengths[:, None]
        matrix = np.full(mask.shape, filler if len(mask) else 0, np.int64)
        matrix[mask] = self.values
        return matrix, mask.astype(np.int64)

    @classmethod
    def from_rows(cls, rows: Sequence[Any], dtype: type) -> Self:
        values = np.concatenate([np.empty(0, dtype), *(np.asarray(row, dtype) for row in rows)])
        return cls.of(values, np.array([len(row) for row in rows], np.int64))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice) -> Self:
        offsets = self.offsets[rows.start : rows.stop + 1]
        return type(self)(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])


@dataclass(frozen=True, slots=True)
class Rows:
    """Named arrays that all have one entry for each row."""

    dense: dict[str, NumpyArray]
    ragged: dict[str, Ragged]

    def __len__(self) -> int:
        arrays: list[NumpyArray | Ragged] = [*self.dense.values(), *self.ragged.values()]
        return len(arrays[0]) if arrays else 0

    def between(self, start: int, stop: int) -> "Rows":
        return Rows(
            {name: array[start:stop] for name, array in self.dense.items()},
            {name: array[start:stop] for name, array in self.ragged.items()},
        )

    def at(self, indices: NDArray[np.int64]) -> "Rows":
        ragged = {
            name: Ragged.of(
                each.values[ranges(each.offsets[indices], each.lengths[indices])], each.lengths[indices]
            )
            for name, each in self.ragged.items()
        }
        return Rows({name: each[indices] for name, each in self.dense.items()}, ragged)

    def in_parts(self, most_rows: int | None) -> list["Rows"]:
        size = most_rows or len(self)
        return [self.between(at, min(at + size, len(self))) for at in range(0, len(self), size)]

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        forms = {name: array for part in parts for name, array in part.dense.items()}
        dense = {name: np.concatenate([part._or_true(name, forms[name]) for part in parts]) for name in forms}
        ragged = {name: Ragged.join([part.ragged[name] for part in parts]) for name in parts[0].ragged}
        return Rows(dense, ragged)

    def _or_true(self, name: str, form: NumpyArray) -> NumpyArray:
        """Rows may leave out a mask that is true throughout."""
        return self.dense[name] if name in self.dense else np.ones((len(self), *form.shape[1:]), np.bool_)

    def widest_row_bytes(self) -> int:
        """A bound on the packed size of one row. It is never 0."""
        dense = sum(array[:1].nbytes for array in self.dense.values())
        ragged = (4 + int(row.lengths.max(initial=0)) * row.values[:1].nbytes for row in self.ragged.values())
        return max(dense + sum(ragged), 1)

    def pack(self) -> bytes:
        dense = {name: pack_array(array) for name, array in self.dense.items()}
        ragged = {
            name: {"values": pack_array(array.values), "lengths": pack_array(array.lengths.astype(np.uint32))}
            for name, array in self.ragged.items()
        }
        return msgpack.packb({"dense": dense, "ragged": ragged})

    @staticmethod
    def unpack(data: bytes) -> "Rows":
        """The arrays are read-only."""
        fields: Any = msgpack.unpackb(data)
        dense = {name: unpack_array(array) for name, array in fields["dense"].items()}
        ragged = {
            name: Ragged.of(unpack_array(array["values"]), unpack_array(array["lengths"]))
            for name, array in fields["ragged"].items()
        }
        return Rows(dense, ragged)


def pack_array(array: NumpyArray) -> dict[str, Any]:
    return {"dtype": array.dtype.name, "shape": list(array.shape), "data": array.tobytes()}


def unpack_array(fields: dict[str, Any]) -> NumpyArray:
    return np.frombuffer(fields["data"], fields["dtype"]).reshape(fields["shape"])
