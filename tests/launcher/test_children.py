import asyncio
import signal
import time

import uvloop

from paceline.bus.access import Access
from paceline.config.load import load_job
from paceline.launch.child_processes import ChildProcesses
from paceline.launch.redis_server import PrivateRedis
from paceline_launcher import processes as module
from paceline_launcher.processes import Children, Setup
from paceline_launcher.restart_policy import Slots
from tests.system.harness import write_job


def test_a_death_a_freeze_and_the_end_of_a_pause_each_end_the_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "FROZEN_SECONDS", 0.05)
    monkeypatch.setattr(module, "_LONGEST_WAIT_SECONDS", 3600)
    job, slots = load_job(write_job(tmp_path)), Slots({"redis": 1})

    async def watch(family):
        redis = PrivateRedis(family.folder)
        children = Children(family, Setup(Access(redis.url, "job"), tmp_path, {}, redis), job, None)
        signals, struck, frozen = [signal.SIGKILL, signal.SIGSTOP], [], []
        async with asyncio.timeout(120):
            while True:
                for child in children.reap():
                    child.slot.note_exit(child.process.returncode, time.monotonic())
                children.tend(slots, lambda _: True)
                frozen += children.kill_frozen()
                for child in (each for each in children.running if each not in struck):
                    if not signals:
                        return struck, frozen
                    child.process.send_signal(signals.pop(0))
                    struck.append(child)
                await children.changed()

    before = signal.getsignal(signal.SIGCHLD)
    try:
        with ChildProcesses() as family:
            struck, frozen = uvloop.run(watch(family))
    finally:
        signal.signal(signal.SIGCHLD, before)
    assert [child.process.returncode for child in struck] == [-signal.SIGKILL] * 2
    assert frozen == struck[1:]
