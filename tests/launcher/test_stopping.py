import os
import signal

import pytest

from tests.system.harness import Run, write_job


@pytest.mark.parametrize("is_skipped", [True, False])
def test_a_stop_gives_up_on_its_checkpoint_at_a_second_ctrl_c_or_after_the_grace(tmp_path, is_skipped):
    job = write_job(tmp_path, 100_000, launch={"grace_seconds": 900 if is_skipped else 1})
    with Run(job) as run:
        run.until_step(1)
        os.kill(run.members("coordinator")[0].pid, signal.SIGSTOP)
        run.process.send_signal(signal.SIGINT)
        if is_skipped:
            run.until(lambda: "Ctrl-C again" in run.output, "the hint")
            run.process.send_signal(signal.SIGINT)
        run.finish(130)
    assert "stopped without a new checkpoint" in run.output
    assert "has been frozen" not in run.output
