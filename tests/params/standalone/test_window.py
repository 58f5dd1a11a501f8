import pytest

from paceline.channel.memory import attach
from paceline.transport.shared_window import OwnWindow

SIZE = 1 << 16


@pytest.fixture
def window():
    if not (own := OwnWindow()).ref:
        pytest.skip("no memory can be shared here")
    return own


def filled(memory, byte):
    memory[:] = bytes([byte]) * len(memory)
    return memory


def test_a_payload_that_was_made_in_the_window_outlasts_those_sent_before_it(window):
    seen = attach(window.ref)
    first, second = (filled(window.room(SIZE), byte) for byte in (1, 2))
    for payload, byte in ((second, 2), (first[SIZE // 2 :], 1), (second, 2), (first, 1)):
        at = window.show(payload)
        assert set(seen[at : at + len(payload)]) == {byte}


def test_the_window_is_lent_again_once_nothing_refers_to_it(window):
    lent = window.room(SIZE)
    lent_at, rest = window.show(lent), lent[8:]
    del lent
    assert window.show(window.room(SIZE)) != lent_at
    del rest
    assert window.show(window.room(SIZE)) == lent_at


@pytest.mark.parametrize("size", [0, 100, 5 << 20])
def test_small_and_large_payloads_take_the_socket(window, size):
    assert len(payload := window.room(size)) == size
    assert window.show(payload) is None
