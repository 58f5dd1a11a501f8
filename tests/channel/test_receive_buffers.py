import subprocess
import sys

import pytest
import torch

from paceline.channel.receive_buffers import ReceiveBuffers

SIZE = 1 << 20


def marked(buffers, size=SIZE):
    """New memory is zeros, so the mark shows whether a buffer has been used before."""
    buffer = buffers.take(size)
    was_used, buffer[0] = buffer[0] == 1, 1
    return buffer, was_used


@pytest.mark.parametrize(
    "hold", [lambda x: x, lambda x: x[5:6], lambda x: x.numpy()[1:], lambda x: x.untyped_storage()]
)
def test_a_buffer_returns_only_when_its_last_view_has_gone(hold):
    buffers = ReceiveBuffers(10 * SIZE)
    held = hold(torch.frombuffer(marked(buffers)[0], dtype=torch.uint8))
    _other, was_used = marked(buffers)
    assert not was_used
    del held
    assert marked(buffers, SIZE - 1000)[1]


def test_a_held_buffer_is_not_reused_while_python_exits():
    script = f"""
import atexit
atexit.register(lambda: print(buffers.take({SIZE})[0]))
from paceline.channel.receive_buffers import ReceiveBuffers
buffers = ReceiveBuffers({SIZE})
held = buffers.take({SIZE})
held[0] = 1
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "0\n"


def test_idle_memory_is_bounded():
    buffers = ReceiveBuffers(2 * SIZE)
    held = [marked(buffers) for _ in range(4)]
    del held
    assert [was_used for _, was_used in [marked(buffers) for _ in range(4)]] == [True, True, False, False]


def test_old_sizes_make_way_for_new_ones():
    buffers = ReceiveBuffers(2 * SIZE)
    marked(buffers, 2 * SIZE)
    assert [marked(buffers)[1] for _ in range(2)] == [False, True]
