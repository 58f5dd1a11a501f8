"""The loops over keys: compiled, cached on disk, and run without the GIL.

A table is far larger than the cache, so each loop asks for the memory that it will need `_AHEAD` keys later.
It asks for it into the second level of the cache, which can wait for more misses at once than the first.

An index is open addressing with linear probing. `regions[partition]` is the start and the mask of its part of
`slots`. A slot is 0, or the low half of a key's hash above its row's number plus one. So a region can grow or
close a gap without touching a row. `rows` is the table as 64-bit words, of which a row's first is its key.

A subscript that is cast to uint64 spares numba's check for a negative one.

They share one file because numba's cache does not notice a change in another.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from paceline.tables.sparse import keys as key_hashing
from paceline.tables.sparse.keys import Floats, Indices, Keys
from paceline.wire.row_layout import HEAD_WORDS

F = TypeVar("F", bound=Callable[..., Any])

SGD, ADAGRAD, ROWWISE_ADAGRAD, ADAM, SUM = range(5)
CHANGED = 1
"""The mark of a row that was written to."""

_AHEAD = 48
_LOW = 0xFFFFFFFF
_DROPPED_BITS = 0x1FFF
_SHOWS, _CLICKS, _UNSEEN_AND_MARKS = 2, 3, 4


def read_only(array: Floats) -> Floats:
    """Gradients may lie in a client's memory. Pass all so, or numba compiles a kernel once for each kind."""
    view = array.view()
    view.setflags(write=False)
    return view


def _kernel(function: F) -> F:
    """It allocates nothing, and so can do without numba's reference counts, which are slow."""
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:
        warnings.warn("no folder can cache the tables' kernels; set NUMBA_CACHE_DIR to one", stacklevel=1)
        return cast(F, numba.njit(**options)(function))


def _inlined(function: F) -> F:
    return cast(F, numba.njit(inline="always")(function))


def _reordered(function: F) -> F:
    """It may add floats side by side, in an order that follows from their number and the processor."""
    options: dict[str, Any] = {"fastmath": {"reassoc"}, "forceinline": True, "_nrt": False}
    return cast(F, numba.njit(**options)(function))


_scramble = numba.njit(key_hashing.scramble)


def _type_prefetch(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, int32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        to_read, into_second_level, data = int32(0), int32(2), int32(1)
        builder.call(prefetch, [builder.inttoptr(arguments[0], pointer), to_read, into_second_level, data])

    return numba.void(numba.int64), emit


def _type_copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        to, source = (builder.inttoptr(each, ir.IntType(8).as_pointer()) for each in arguments[:2])
        cgutils.raw_memcpy(builder, to, source, arguments[2], 1)  # type: ignore[no-untyped-call]

    return numba.void(numba.uintp, numba.uintp, numba.intp), emit


_prefetch: Any = intrinsic(_type_prefetch)
_copy: Any = intrinsic(_type_copy)


@_inlined
def _ahead(array: Keys | Indices, place: int) -> Any:
    return array[np.uint64(min(place + _AHEAD, len(array) - 1))]


@_inlined
def _prefetch_row(rows: Any, number: int, size: int) -> None:
    """Fetch a row's first `size` bytes. A branch on how many lines those touch would cost more."""
    start, size = np.int64(rows.ctypes.data) + number * rows.strides[0], min(size, 512)
    for offset in range(0, size, 64):
        _prefetch(start + offset)
    _prefetch(start + size - 1)


@_inlined
def _hash(key: Any) -> Any:
    return np.int64(_scramble(key))


@_inlined
def _home(regions: Indices, hashed: Any) -> tuple[int, int, int]:
    """The start and mask of a key's region, and the half of its hash that its slot holds."""
    partition = (hashed >> 56) & 255
    return regions[partition, 0], regions[partition, 1], hashed & _LOW


@_inlined
def _prefetch_slot(slots: Indices, regions: Indices, hashed: Any) -> None:
    """And for the next few, where a search tends to end."""
    start, mask, tag = _home(regions, hashed)
    address = np.int64(slots.ctypes.data) + 8 * (start + (tag & mask))
    _prefetch(address)
    _prefetch(address + 24)


@_inlined
def _slot_of(slots: Indices, regions: Indices, rows: Keys, key: Any) -> int:
    """Where the key's slot is, or the empty one that ends its search."""
    start, mask, tag = _home(regions, _hash(key))
    at = tag & mask
    while slots[start + at] != 0:
        slot = slots[start + at]
        if (slot >> 32) & _LOW == tag and rows[(slot & _LOW) - 1, 0] == key:
            break
        at = (at + 1) & mask
    return start + at


@_inlined
def _put(slots: Indices, start: int, mask: int, slot: int) -> None:
    at = (slot >> 32) & mask
    while slots[start + at] != 0:
        at = (at + 1) & mask
    slots[start + at] = slot


@_reordered
def _sum_of_squares(values: Floats) -> Any:
    total = np.float32(0)
    for at in range(len(values)):
        total += values[at] * values[at]
    return total


@_inlined
def _copy_row(floats: Floats, number: int, first: int, target: Floats) -> None:
    """Row -1 is zeros."""
    if number < 0:
        for column in range(len(target)):
            target[column] = 0
    else:
        _copy(target.ctypes.data, floats[number, first:].ctypes.data, 4 * len(target))


@_kernel
def find(slots: Indices, regions: Indices, rows: Keys, keys: Keys, found: Indices, weights: Floats) -> None:
    """Each key's row or -1, and as many of its weights as there is space for.

    The first pass hashes several keys in one instruction. The second trusts the hash, so that the third can
    prefetch the rows that it checks.
    """
    floats = rows.view(np.float32)
    for place in range(len(keys)):
        found[place] = _hash(keys[place])
    for place in range(len(keys)):
        _prefetch_slot(slots, regions, _ahead(found, place))
        start, mask, tag = _home(regions, found[place])
        at = tag & mask
        while slots[start + at] != 0 and (slots[start + at] >> 32) & _LOW != tag:
            at = (at + 1) & mask
        found[place] = (slots[start + at] & _LOW) - 1
    for place in range(len(keys)):
        _prefetch_row(rows, _ahead(found, place), 4 * (HEAD_WORDS + weights.shape[1]))
        if found[place] >= 0 and rows[found[place], 0] != keys[place]:
            found[place] = (slots[_slot_of(slots, regions, rows, keys[place])] & _LOW) - 1
        _copy_row(floats, found[place], HEAD_WORDS, weights[place])


@_kernel
def link(slots: Indices, regions: Indices, keys: Keys, first_row: int) -> None:
    """Enter new keys as consecutive rows."""
    for place in range(len(keys)):
        _prefetch_slot(slots, regions, _hash(_ahead(keys, place)))
        start, mask, tag = _home(regions, _hash(keys[place]))
        _put(slots, start, mask, (tag << 32) | (first_row + place + 1))


@_kernel
def relink(slots: Indices, old: Indices, start: int, mask: int) -> None:
    for slot in old:
        if slot != 0:
            _put(slots, start, mask, slot)


@_kernel
def remove(slots: Indices, regions: Indices, rows: Keys, count: int, keys: Keys) -> None:
    """Remove keys that are present. The last of the `count` rows moves into each gap."""
    for key in keys:
        start, mask, _ = _home(regions, _hash(key))
        gap = _slot_of(slots, regions, rows, key) - start
        row = (slots[start + gap] & _LOW) - 1
        at = (gap + 1) & mask
        while slots[start + at] != 0:
            if (at - (slots[start + at] >> 32)) & mask >= (at - gap) & mask:
                slots[start + gap] = slots[start + at]
                gap = at
            at = (at + 1) & mask
        slots[start + gap] = 0
        count -= 1
        if row != count:
            slots[_slot_of(slots, regions, rows, rows[count, 0])] += row - count
            for word in range(rows.shape[1]):
                rows[row, word] = rows[count, word]


@_kernel
def gather(floats: Floats, numbers: Indices, out: Floats) -> None:
    for place in range(len(numbers)):
        _prefetch_row(floats, _ahead(numbers, place), floats.strides[0])
        _copy_row(floats, numbers[place], 0, out[place])


@_kernel
def chain(keys: Keys, lasts: Any, firsts: Indices, later: Indices) -> int:
    """Where each distinct key first comes, and for each entry its key's next, or -1. Returns the keys' count.

    `lasts` is space for a hash table, zeroed. A slot is 0, or the last entry so far of its key plus one.
    """
    mask, count = len(lasts) - 1, 0
    for entry in range(len(keys)):
        later[entry] = _hash(keys[entry]) & mask
    for entry in range(len(keys)):
        at, later[entry] = later[entry], -1
        while lasts[at] != 0 and keys[lasts[at] - 1] != keys[entry]:
            at = (at + 1) & mask
        if lasts[at] == 0:
            firsts[count] = entry
            count += 1
        else:
            later[lasts[at] - 1] = entry
        lasts[at] = entry + 1
    return count


@_kernel
def number_keys(keys: Keys, slots: Any, distinct: Keys, places: Indices) -> int:
    """The distinct keys as they first come, and each entry's place among them. Returns their count.

    `slots` is space for a hash table, zeroed. No branch asks whether a key is new, as none could be foreseen.
    """
    mask, count = len(slots) - 1, 0
    for entry in range(len(keys)):
        places[entry] = _hash(keys[entry]) & mask
    for entry in range(len(keys)):
        at, distinct[np.uint64(count)] = places[entry], keys[entry]
        while True:
            slot = slots[np.uint64(at)]
            place = slot - 1 if slot else count
            if distinct[np.uint64(place)] == keys[entry]:
                break
            at = (at + 1) & mask
        slots[np.uint64(at)], places[entry] = place + 1, place
        count += place == count
    return count


@_kernel
def add_up(values: Floats, places: Indices, sums: Floats) -> None:
    for entry in range(len(places)):
        source, target = values[entry], sums[np.uint64(places[entry])]
        for column in range(len(target)):
            target[column] += source[column]


@_kernel
def draw(keys: Keys, salt: np.uint64, is_normal: bool, scale: float, out: Floats) -> None:
    """Values that depend only on the salt, the key and the column."""
    for place in range(len(keys)):
        stream = _scramble(keys[place] ^ salt)
        for column in range(out.shape[1]):
            bits = np.int64(_scramble(stream + np.uint64(column)))
            one, other = ((bits & _LOW) + 0.5) / 2**32, ((bits >> 32) & _LOW) / 2**32
            value = math.sqrt(-2 * math.log(one)) * math.cos(math.tau * other) if is_normal else 2 * one - 1
            out[place, column] = scale * value


@_kernel
def update(
    floats: Floats, numbers: Indices, entries: Any, rule: int, settings: Any, gradient: Floats
) -> None:
    """Add up each row's chain of entries, count its shows and clicks, and step it by torch.optim's formulas.

    Row -1 is passed over. Under a rule that is none of the built-in ones, only the counts change.
    `gradient` is space for one.
    """
    firsts, later, values, shows, clicks = entries
    words, dim = floats.view(np.uint32), len(gradient)
    lr, decay, eps = np.float32(settings.lr), np.float32(settings.weight_decay), np.float32(settings.eps)
    low, high = np.float32(settings.low), np.float32(settings.high)
    for place in range(len(numbers)):
        _prefetch_row(floats, _ahead(numbers, place), floats.strides[0])
        if numbers[place] < 0:
            continue
        number, entry = np.uint64(numbers[place]), np.uint64(firsts[place])
        words[number, _UNSEEN_AND_MARKS] = words[number, _UNSEEN_AND_MARKS] & 0xFFFF0000 | CHANGED << 16
        row = floats[number]
        weights, state = row[HEAD_WORDS:], row[HEAD_WORDS + dim :]
        given = values[entry]
        for column in range(dim):
            gradient[column] = given[column] + decay * weights[column]
        row[_SHOWS] += shows[entry]
        row[_CLICKS] += clicks[entry]
        while later[entry] >= 0:
            entry = np.uint64(later[entry])
            row[_SHOWS] += shows[entry]
            row[_CLICKS] += clicks[entry]
            given = values[entry]
            for column in range(dim):
                gradient[column] += given[column]
        rate = lr
        if rule == ADAGRAD:
            for column in range(dim):
                state[column] += gradient[column] * gradient[column]
                gradient[column] /= np.sqrt(state[column]) + eps
        elif rule == ROWWISE_ADAGRAD:
            state[0] += _sum_of_squares(gradient) / np.float32(dim)
            rate = lr / (np.sqrt(state[0]) + eps)
        elif rule == ADAM:
            state[2 * dim] += 1
            rate = np.float32(settings.lr / (1 - settings.beta1 ** np.float64(state[2 * dim])))
            correction = np.float32(math.sqrt(1 - settings.beta2 ** np.float64(state[2 * dim])))
            mean, square = state, state[dim:]
            for column in range(dim):
                mean[column] += np.float32(1 - settings.beta1) * (gradient[column] - mean[column])
                square[column] += np.float32(1 - settings.beta2) * (gradient[column] ** 2 - square[column])
                gradient[column] = mean[column] / (np.sqrt(square[column]) / correction + eps)
        elif rule == SUM:
            rate = np.float32(-1)
        elif rule != SGD:
            continue
        for column in range(dim):
            weights[column] = min(max(weights[column] - rate * gradient[column], low), high)


@_kernel
def round_randomly(floats: Floats, dim: int, salt: np.uint64) -> None:
    """Round rows' weights to float16's precision, up or down with the chances that keep their mean."""
    bits, keys = floats.view(np.uint32), floats.view(np.uint64)
    for number in range(len(floats)):
        stream = _scramble(keys[number, 0] ^ salt)
        for column in range(dim):
            noise = np.uint32(_scramble(stream + np.uint64(column)) & np.uint64(_DROPPED_BITS))
            at = HEAD_WORDS + column
            bits[number, at] = (bits[number, at] + noise) & ~_DROPPED_BITS


@_kernel
def swap(slots: Indices, regions: Indices, rows: Keys, ones: Indices, others: Indices) -> None:
    """Exchange the places of pairs of rows."""
    for place in range(len(ones)):
        one, other = ones[place], others[place]
        of_one, of_other = (
            _slot_of(slots, regions, rows, rows[one, 0]),
            _slot_of(slots, regions, rows, rows[other, 0]),
        )
        slots[of_one] += other - one
        slots[of_other] += one - other
        for word in range(rows.shape[1]):
            rows[one, word], rows[other, word] = rows[other, word], rows[one, word]
