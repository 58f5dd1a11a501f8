import gc
import logging
import os
import secrets
import shutil
import signal
import subprocess
import sys
from urllib.request import urlopen

import pytest

from paceline.bus.access import Access
from paceline.launch.redis_server import PrivateRedis, private_folder
from tests.private_redis import running_redis
from tests.warm.starts import COLD, Template

collect_ignore = ["deploy/real"]  # They are for `make test-deploy`, which names them.

# The tests start hundreds of processes, which should not each compile the project anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Idle threads of torch and numpy would spin on the cores that those processes need.
os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"}
gc.set_threshold(50_000, 20, 20)

# A shell's `&` and nohup leave these signals ignored, and the tests' processes would inherit that.
for number, handler in {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: signal.SIG_DFL}.items():
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, handler)


def pytest_configure(config):
    config.addinivalue_line("markers", "cold: starts every process anew, as a user does, and forks none")
    if sys.platform == "linux":
        Template().install()


def pytest_collection_finish():
    gc.freeze()  # What has been imported lasts, and need not be scanned again.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A failure shows how the logs of its runs end, since a report may be all that is left of it."""
    report = yield
    if report.failed and (folder := getattr(item, "funcargs", {}).get("tmp_path")):
        for log in sorted(folder.glob("**/logs/*.log")):
            lines = log.read_text(errors="replace").splitlines()
            report.sections.append((f"end of {log.relative_to(folder)}", "\n".join(lines[-25:])))
    return report


@pytest.fixture(autouse=True)
def _cold_starts(request, monkeypatch):
    if request.node.get_closest_marker("cold"):
        monkeypatch.setenv(COLD, "1")


@pytest.fixture(autouse=True)
def _no_outside_redis(monkeypatch):
    monkeypatch.delenv("PACELINE_REDIS_URL", raising=False)
    monkeypatch.delenv("PACELINE_SECRET", raising=False)


@pytest.fixture(autouse=True)
def _warnings_stay_on():
    yield
    names = (name for name in list(logging.root.manager.loggerDict) if name.startswith("paceline"))
    assert not [name for name in names if logging.getLogger(name).level > logging.WARNING]


@pytest.fixture(scope="session")
def redis_url():
    """A real server, shared by the tests that never kill it."""
    folder = private_folder()
    redis = PrivateRedis(folder)
    with running_redis(redis):
        yield redis.url
    shutil.rmtree(folder)


@pytest.fixture
def access(redis_url):
    return Access(redis_url, f"test-{secrets.token_hex(4)}", secrets.token_hex(16))


@pytest.fixture
async def bus(access):
    async with access.bus() as bus:
        yield bus
        await bus.sweep()


@pytest.fixture
def start_service(access):
    """Starts `paceline-NAME serve ARGS…` as a real process in the test's job, and kills it afterwards."""
    processes = []

    def start(name, *args, job_id=access.job_id, **popen):
        command = [sys.executable, "-m", f"paceline_{name}", "serve", *map(str, args), "--job-id", job_id]
        processes.append(subprocess.Popen(command, env=os.environ | access.environment(), **popen))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def bucket(monkeypatch):
    """moto stands in for S3, on loopback."""
    import boto3
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    urlopen(f"{endpoint}/moto-api/reset", b"").close()  # The servers of one process share their buckets.
    keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_DEFAULT_REGION": "us-east-1"}
    for name, value in {**keys, "AWS_ENDPOINT_URL": endpoint, "AWS_EC2_METADATA_DISABLED": "true"}.items():
        monkeypatch.setenv(name, value)
    boto3.client("s3", endpoint_url=endpoint).create_bucket(Bucket="runs")
    s3fs.S3FileSystem.clear_instance_cache()
    yield "s3://runs"
    s3fs.S3FileSystem.clear_instance_cache()
    server.stop()
