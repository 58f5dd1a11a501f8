import os
import subprocess
from contextlib import contextmanager


@contextmanager
def running_redis(redis):
    """Run a PrivateRedis for the length of a block."""
    with redis.log.open("ab") as log:
        process = subprocess.Popen(
            redis.command,
            env=os.environ | redis.environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    try:
        redis.wait_for(process)
        yield process
    finally:
        process.kill()
        process.wait()
