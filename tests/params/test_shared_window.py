import pytest

from paceline.channel.memory import attach
from paceline.transport.shared_payload_memory import SharedWindow

SIZE = 1 << 16


@pytest.fixture
def window():
    if not (own := SharedWindow()).ref:
        pytest.skip("no memory can be shared here")
    return own


def filled(memory, byte):
    memory[:] = bytes([byte]) * len(memory)
    return memory


def test_a_payload_that_was_made_in_the_window_outlasts_those_sent_before_it(window):
    seen = attach(window.ref)
    first, second = (filled(window.allocate(SIZE), byte) for byte in (1, 2))
    for payload, byte in ((second, 2), (first[SIZE // 2 :], 1), (second, 2), (first, 1)):
        at = window.place(payload)
        assert set(seen[at : at + len(payload)]) == {byte}


def test_the_window_is_lent_again_once_nothing_refers_to_it(window):
    lent = window.allocate(SIZE)
    lent_at, rest = window.place(lent), lent[8:]
    del lent
    assert window.place(window.allocate(SIZE)) != lent_at
    del rest
    assert window.place(window.allocate(SIZE)) == lent_at


@pytest.mark.parametrize("size", [0, 100, 5 << 20])
def test_small_and_large_payloads_take_the_socket(window, size):
    assert len(payload := window.allocate(size)) == size
    assert window.place(payload) is None
