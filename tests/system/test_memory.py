"""Queues are bounded, and nothing grows with the number of steps."""

import itertools
import time

import psutil
import pytest
import redis

from tests.system.harness import Run, write_job


def data_keys(client):
    """The bytes in each key, but for the streams that heartbeats and polls keep turning over."""
    return {key: client.memory_usage(key, samples=0) for key in client.keys("*feed*") if b"inbox" not in key}


def test_with_trainers_stopped_redis_and_every_service_level_off(tmp_path, faults):
    faults.hold(5)
    with Run(write_job(tmp_path, steps=10**6), env=faults.env) as run:
        run.until_step(4)
        with redis.Redis.from_url(run.launch.access().redis_url) as client:
            seen, processes = [], [psutil.Process(member.pid) for member in run.members()]

            def is_level():
                megabytes = [process.memory_info().rss >> 20 for process in processes]
                seen.append((time.monotonic(), (data_keys(client), megabytes)))
                same = list(itertools.takewhile(lambda each: each[1] == seen[-1][1], reversed(seen)))
                return same[0][0] - same[-1][0] > 3

            run.until(is_level, "Redis and the services levelled off")
    assert 0 < len(seen[-1][1][0]) < 50


@pytest.mark.cold
def test_ten_times_the_steps_take_no_more_memory(tmp_path, faults):
    def measure(step):
        faults.hold(step + 1)
        run.until_step(step)
        with redis.Redis.from_url(run.launch.access().redis_url) as client:
            keys = client.dbsize()
        processes = {member.service: psutil.Process(member.pid) for member in run.members()}
        processes["launcher"] = psutil.Process(run.process.pid)
        return keys, {name: (each.memory_info().rss, each.num_fds()) for name, each in processes.items()}

    faults.hold(1)
    job = write_job(
        tmp_path, steps=10**6, train={"checkpoint_every": 50, "validate_every": 50, "batches_per_step": 2}
    )
    with Run(job, env=faults.env) as run:
        (keys_before, before), (keys_after, after) = measure(55), measure(555)
    assert keys_after <= keys_before + 10
    for name, (memory, files) in before.items():
        assert after[name][0] < memory + (3 << 20), name
        assert after[name][1] <= files + 8, name
