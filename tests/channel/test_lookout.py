import socket

import pytest

from paceline.channel import busy_wait as lookout
from paceline.channel.blocking_or_async import run_blocking
from paceline.channel.busy_wait import AWAKE_SECONDS, Lookout


class Scene:
    """The clock and the waiter. A message comes after a given time, and each look takes 10 µs."""

    def __init__(self, ours, theirs):
        self.ours, self.theirs, self.lookout = ours, theirs, Lookout()
        self.now = self.comes = self.awake = 0.0

    def monotonic(self):
        return self.now

    async def sleep(self, _):
        self.now, self.awake = self.now + 1e-5, self.awake + 1e-5
        if self.now >= self.comes:
            self.theirs.send(b"!")

    async def ready(self, _, seconds):
        self.now = min(self.comes, self.now + seconds)
        self.theirs.send(b"!")
        return self.now == self.comes

    def wait(self, delay, timeout=1.0):
        """How long it was awake."""
        self.comes, self.awake = self.now + delay, 0.0
        run_blocking(self.lookout.wait(self.ours.fileno(), self, timeout))
        assert self.ours.recv(2) == b"!"
        return self.awake


@pytest.fixture
def scene(monkeypatch):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        monkeypatch.setattr(lookout, "time", scene := Scene(ours, theirs))
        yield scene


def test_it_stays_awake_only_after_a_brief_wait_and_only_briefly(scene):
    awake = [scene.wait(delay) for delay in (0.1, 1e-4, 1e-4, 2e-4, 0.1, 0.1, 1e-4)]
    assert awake == pytest.approx([0, 0, 1e-4, 2e-4, AWAKE_SECONDS, 0, 0], abs=2e-5)


def test_time_awake_counts_towards_the_timeout(scene):
    scene.wait(1e-4)
    began = scene.now
    scene.wait(5.0, timeout=0.01)
    assert scene.now - began == pytest.approx(0.01)
