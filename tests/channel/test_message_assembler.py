import math
import random

import msgpack
import pytest

from paceline.base.errors import MessageError
from paceline.channel.frames import frame_head
from paceline.channel.inbox import Inbox
from paceline.channel.message_assembler import MessageAssembler
from paceline.channel.tensor_packing import unpack
from paceline.config.tensor_spec import ITEM_SIZES
from paceline.wire.messages.channel import CloseChannel, Parcel, ParcelPiece, PieceCopied

LIMIT = 1000
RING = memoryview(bytes(range(100)))
META = msgpack.packb({"a": [1, 2.5], 3: None})
SHARED = frame_head(Parcel(tensors=[("uint8", (3,)), ("int16", (2,))], shared=True))
STREAM = b"".join(
    [
        frame_head(Parcel(meta_size=len(META)), len(META)) + META,
        frame_head(Parcel(tensors=[("uint8", (2,)), ("float32", (0, 4)), ("int16", ())]), 4) + b"abcd",
        SHARED,
        frame_head(ParcelPiece(offset=10, size=5)),
        frame_head(ParcelPiece(offset=0, size=2)),
        frame_head(CloseChannel()),
    ]
)


class Bench:
    """An assembler with room for one message, so that it is held at nearly every one."""

    def __init__(self, ring=RING):
        self.inbox, self.allocated, self.seen = Inbox(1, LIMIT), [], []
        self.assembler = MessageAssembler("s", self.inbox, self.allocate, ring)

    def allocate(self, size):
        self.allocated.append(size)
        return memoryview(bytearray(size))

    def play(self, stream, step=LIMIT):
        """The messages, and then the error if there is one."""
        try:
            for at in range(0, len(stream), step):
                self.assembler.feed(stream[at : at + step])
                while self.assembler.is_paused:
                    self.take()
                    self.assembler.resume()
        except MessageError as error:
            self.take()
            return [*self.seen, str(error)]
        self.take()
        return self.seen

    def take(self):
        if arrival := self.inbox.take():
            assert [each.shape for each in unpack(arrival).tensors] == [shape for _, shape in arrival.tensors]
            self.seen.append((repr(arrival.meta), [bytes(buffer) for buffer in arrival.buffers]))


@pytest.mark.parametrize("step", [1, 7, len(STREAM)])
def test_messages_do_not_depend_on_how_the_bytes_come(step):
    bench = Bench()
    assert bench.play(STREAM, step) == [
        ("{'a': [1, 2.5], 3: None}", []),
        ("None", [b"ab", b"", b"cd"]),
        ("None", [bytes([10, 11, 12]), bytes([13, 14, 0, 1])]),
    ]
    assert (bench.assembler.message_count, bench.assembler.is_finished) == (3, True)
    assert bench.assembler.replies == 2 * frame_head(PieceCopied())


def test_a_message_takes_no_memory_until_it_has_room():
    bench = Bench()
    bench.assembler.feed(frame_head(Parcel()) + SHARED)
    assert (bench.assembler.is_paused, bench.allocated) == (True, [0])
    bench.take()
    bench.assembler.resume()
    assert (bench.assembler.is_paused, bench.allocated, len(bench.inbox)) == (False, [0, 0, 3, 4], 0)


@pytest.mark.parametrize(
    ("stream", "cause"),
    [
        (frame_head(Parcel(tensors=[("uint8", (1001,))]), 1001), "over the limit of 1,000"),
        (frame_head(Parcel(tensors=[("float32", (2**40,))], shared=True)), "over the limit of 1,000"),
        (frame_head(Parcel(tensors=[("uint8", (1000,))], meta_size=1), 1000), "over the limit of 1,000"),
        (frame_head(Parcel(tensors=[("uint8", (0, 2**62, 4))])), "too large"),
        (frame_head(Parcel(tensors=[("uint8", (4,))]), 3), "came with a payload of 3"),
        (frame_head(ParcelPiece(offset=0, size=1)), "ParcelPiece is out of place"),
        (frame_head(PieceCopied()), "PieceCopied is out of place"),
    ],
)
def test_a_bad_parcel_is_refused_before_memory_is_taken(stream, cause):
    bench = Bench()
    (error,) = bench.play(stream)
    assert cause in error
    assert bench.allocated == []


@pytest.mark.parametrize(
    ("ring", "message", "cause"),
    [
        (RING, ParcelPiece(offset=99, size=2), "a piece lies outside the shared memory"),
        (None, ParcelPiece(offset=0, size=7), "a piece lies outside the shared memory"),
        (RING, ParcelPiece(offset=0, size=8), "a piece reaches past the end of its tensors"),
        (RING, Parcel(), "Parcel is out of place"),
        (RING, CloseChannel(), "CloseChannel is out of place"),
    ],
)
def test_a_shared_parcel_that_goes_wrong_is_not_delivered(ring, message, cause):
    assert Bench(ring).play(SHARED + frame_head(message)) == [cause]


def test_meta_that_is_not_msgpack_is_refused():
    (error,) = Bench().play(frame_head(Parcel(meta_size=1), 1) + b"\xc1")
    assert "meta that cannot be read" in error


def mangled_bytes(rng):
    stream = bytearray(STREAM)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(stream))
        stream[at : at + rng.choice([0, 1, 1, 4])] = rng.randbytes(rng.choice([0, 1, 1, 4]))
    return bytes(stream)


def odd_frames(rng):
    """Well-formed, so that they get past the decoder, and with sizes at the edges."""

    def number():
        return rng.choice([0, 0, 1, 1, 2, 3, 8, 100, 1000, 1001, 2**31, 2**63 - 1])

    def frame():
        tensors = [
            (rng.choice(["uint8", "bfloat16", "complex128"]), [number() for _ in range(rng.randrange(4))])
            for _ in range(rng.randrange(3))
        ]
        size = sum(ITEM_SIZES[dtype] * math.prod(shape) for dtype, shape in tensors) % 2**63
        meta = rng.choice([b"", b"", b"\1", rng.randbytes(rng.randrange(8))])
        payload = meta + rng.randbytes(min(size, LIMIT))
        return rng.choice(
            [
                frame_head(Parcel(tensors=tensors, meta_size=len(meta)), size + len(meta)) + payload,
                frame_head(Parcel(tensors=tensors, meta_size=number(), shared=True)),
                frame_head(ParcelPiece(offset=number(), size=number() or 1)),
            ]
        )

    return b"".join(frame() for _ in range(4))


@pytest.mark.parametrize("make", [mangled_bytes, odd_frames])
def test_fuzzed_streams_end_alike_whole_and_a_byte_at_a_time(make):
    rng, outcomes = random.Random(0), []
    for _ in range(1500):
        stream, bench = make(rng), Bench()
        whole = bench.play(stream, len(stream))
        assert Bench().play(stream, 1) == whole
        assert max(bench.allocated, default=0) <= LIMIT
        outcomes += map(type, whole)
    assert outcomes.count(str) > 500 and outcomes.count(tuple) > 200
