import socket

import pytest

from paceline.channel import busy_wait
from paceline.channel.blocking_or_async import run_blocking
from paceline.channel.busy_wait import SPIN_SECONDS, BusyWait


class FakeClock:
    """The clock and the waiter. A message comes after a given time, and each look takes 10 µs."""

    def __init__(self, ours, theirs):
        self.ours, self.theirs, self.busy_wait = ours, theirs, BusyWait()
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
        run_blocking(self.busy_wait.wait(self.ours.fileno(), self, timeout))
        assert self.ours.recv(2) == b"!"
        return self.awake


@pytest.fixture
def clock(monkeypatch):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        monkeypatch.setattr(busy_wait, "time", clock := FakeClock(ours, theirs))
        yield clock


def test_it_stays_awake_only_after_a_brief_wait_and_only_briefly(clock):
    awake = [clock.wait(delay) for delay in (0.1, 1e-4, 1e-4, 2e-4, 0.1, 0.1, 1e-4)]
    assert awake == pytest.approx([0, 0, 1e-4, 2e-4, SPIN_SECONDS, 0, 0], abs=2e-5)


def test_time_awake_counts_towards_the_timeout(clock):
    clock.wait(1e-4)
    began = clock.now
    clock.wait(5.0, timeout=0.01)
    assert clock.now - began == pytest.approx(0.01)
