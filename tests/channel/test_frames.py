import random
import tracemalloc

import pytest

from paceline.base.errors import MessageError
from paceline.channel.frames import LENGTHS, Frame, FrameParser, copy_into, frame_head
from paceline.wire.codec import encode
from paceline.wire.messages.parameters import Accepted, Challenge, Pull

MESSAGES = [Accepted(), Challenge(member="m", nonce=bytes(range(40))), Pull(generation=1, start=2, stop=9)]
STREAM = b"".join(map(frame_head, MESSAGES))


def parse(stream, step):
    """The frames, and then the error if there is one."""
    parser, data, seen = FrameParser(1000, 1000), memoryview(stream), []
    try:
        while data:
            count = copy_into(data[:step], parser.space)
            data = data[count:]
            if frame := parser.advance(count):
                seen.append(frame)
    except MessageError as error:
        seen.append(str(error))
    return seen


def test_messages_that_repeat_in_turns_are_decoded_once():
    frames = parse(STREAM * 2, 7)
    assert [frame.message for frame in frames] == MESSAGES * 2
    assert all(first.message is again.message for first, again in zip(frames[:3], frames[3:], strict=True))


def test_a_frame_is_two_lengths_and_a_message():
    encoded = encode(Accepted())
    assert frame_head(Accepted(), 258) == bytes([len(encoded), 0, 0, 0, 2, 1, 0, 0, 0, 0, 0, 0]) + encoded


@pytest.mark.parametrize("step", [1, 5, 12, len(STREAM)])
def test_frames_do_not_depend_on_how_the_bytes_come(step):
    assert parse(STREAM, step) == [Frame(message, 0) for message in MESSAGES]


@pytest.mark.parametrize(
    ("lengths", "cause"),
    [
        ((1001, 0), "a message of 1,001 bytes is over the limit of 1,000"),
        ((2**32 - 1, 0), "a message of 4,294,967,295 bytes is over the limit of 1,000"),
        ((10, 1001), "a payload of 1,001 bytes is over the limit of 1,000"),
        ((0, 0), "a frame has no message"),
    ],
)
def test_bad_lengths_are_refused_before_memory_is_taken(lengths, cause):
    tracemalloc.start()
    try:
        assert parse(LENGTHS.pack(*lengths), 12) == [cause]
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_mangled_streams_parse_alike_whole_and_a_byte_at_a_time():
    rng, refused = random.Random(0), 0
    for _ in range(2000):
        stream = bytearray(STREAM)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(stream))
            stream[at : at + rng.choice([0, 1, 1, 4])] = rng.randbytes(rng.choice([0, 1, 1, 4]))
        whole = parse(stream, len(stream))
        assert parse(stream, 1) == whole
        refused += any(isinstance(each, str) for each in whole)
    assert 1000 < refused < 2000
