import subprocess
import sys

import pytest
import torch

from paceline.channel.receive_buffers import Recycler

SIZE = 1 << 20


def marked(recycler, size=SIZE):
    """New memory is zeros, so the mark shows whether a buffer has been used before."""
    buffer = recycler.take(size)
    was_used, buffer[0] = buffer[0] == 1, 1
    return buffer, was_used


@pytest.mark.parametrize(
    "hold", [lambda x: x, lambda x: x[5:6], lambda x: x.numpy()[1:], lambda x: x.untyped_storage()]
)
def test_a_buffer_returns_only_when_its_last_view_has_gone(hold):
    recycler = Recycler(10 * SIZE)
    held = hold(torch.frombuffer(marked(recycler)[0], dtype=torch.uint8))
    _other, was_used = marked(recycler)
    assert not was_used
    del held
    assert marked(recycler, SIZE - 1000)[1]


def test_a_held_buffer_is_not_reused_while_python_exits():
    script = f"""
import atexit
atexit.register(lambda: print(recycler.take({SIZE})[0]))
from paceline.channel.receive_buffers import Recycler
recycler = Recycler({SIZE})
held = recycler.take({SIZE})
held[0] = 1
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "0\n"


def test_idle_memory_is_bounded():
    recycler = Recycler(2 * SIZE)
    held = [marked(recycler) for _ in range(4)]
    del held
    assert [was_used for _, was_used in [marked(recycler) for _ in range(4)]] == [True, True, False, False]


def test_old_sizes_make_way_for_new_ones():
    recycler = Recycler(2 * SIZE)
    marked(recycler, 2 * SIZE)
    assert [marked(recycler)[1] for _ in range(2)] == [False, True]
