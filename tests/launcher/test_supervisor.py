import asyncio
import signal

import uvloop

from paceline.launch.supervision import supervisor as module
from paceline.launch.supervision.child_processes import ChildProcesses
from paceline.launch.supervision.restart_policy import RestartPolicy
from paceline.launch.supervision.supervisor import SupervisedProcess, Supervisor


def test_a_death_a_freeze_and_the_end_of_a_pause_each_end_the_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_LONGEST_WAIT_SECONDS", 3600)
    scripts, said = ["kill -KILL $$", "kill -STOP $$", *["echo no luck; exit 3"] * 2], []
    monkeypatch.setattr("paceline.launch.supervision.restart_policy.MOST_CRASHES", 2)

    async def supervise(group):
        def start(slot):
            process = group.spawn(["sh", "-c", scripts.pop(0)], {}, tmp_path / "log")
            return SupervisedProcess(slot, slot.name, process, tmp_path / "log")

        supervisor = Supervisor(RestartPolicy({"loader": 1}, frozen_seconds=0.05), start, said.append, group)
        supervisor.wake_on_sigchld()
        async with asyncio.timeout(120):
            while True:
                if error := supervisor.handle_exit(await supervisor.next_exit()):
                    return str(error)

    before = signal.getsignal(signal.SIGCHLD)
    try:
        with ChildProcesses() as group:
            error = uvloop.run(supervise(group))
    finally:
        signal.signal(signal.SIGCHLD, before)
    killed = "loader-0 was killed by SIGKILL; starting it again"
    crashed = "loader-0 exited with status 3; starting it again"
    assert said == [killed, "loader-0 has been frozen for 0 s", killed, crashed]
    assert error.startswith("loader-0 ended 4 times") and error.endswith("no luck")
