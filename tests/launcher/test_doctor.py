import asyncio
import re
import socket
import sys
from dataclasses import replace

import pytest

from paceline.base.errors import InputError
from paceline.base.tasks import first
from paceline.config import machine as gpu_driver
from paceline.service.options import ServeOptions
from paceline.service.service import Service
from paceline.transport.listener import ShardListener
from paceline.wire.messages.calls import SeatHeld
from paceline_launcher.commands.doctor import doctor
from paceline_launcher.doctor import machine, network
from tests.bus.servers import Servers, write_certificates
from tests.system.harness import paceline


@pytest.fixture
def examine(capsys):
    """The exit status, and each subject's status with its text."""

    def examine(*arguments, **options):
        status = doctor(*arguments, **options)
        rows = re.findall(r"^(\w+) +(.+?)  +(.*(?:\n .*)*)", capsys.readouterr().out, re.MULTILINE)
        return status, {subject: f"{status}: {text}" for status, subject, text in rows}

    return examine


def test_a_sound_machine():
    printed = paceline("doctor")
    assert re.findall(r"^(?:ok|warning) +(.+?)  ", printed, re.MULTILINE) == [
        "Redis",
        "connections",
        "shared memory",
        "GPU",
        "back end",
    ]


def test_redis(tmp_path, monkeypatch, examine):
    with Servers(tmp_path, tls=True) as servers:
        monkeypatch.setenv("PACELINE_REDIS_URL", servers.url(server := servers.start()))
        status, found = examine()
        assert status == 0 and re.match(rf"ok: .* at 127.0.0.1:{server.port}, with TLS", found["Redis"])
        assert found["shared memory"].startswith("ok" if sys.platform == "linux" else "warning")
        assert not server.admin.keys()

        server.admin.execute_command("ACL", "SETUSER", "paceline", "-xautoclaim")
        status, found = examine()
        assert status == 2 and re.match("failed: .*xautoclaim", found["Redis"])
        assert found["back end"].startswith("ok") and servers.password not in str(found)


async def test_a_redis_that_is_away(access, monkeypatch):
    monkeypatch.setattr(network, "_ANSWER_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        away = replace(access, redis_url=f"redis://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(InputError, match="Start it, or correct PACELINE_REDIS_URL"):
            await network.check_redis(away, is_local=True)


def test_a_certificate_that_its_own_authority_did_not_sign_and_a_missing_scheduler(
    tmp_path, monkeypatch, examine
):
    folder, other = write_certificates(tmp_path / "tls"), write_certificates(tmp_path / "other")
    monkeypatch.setenv("PACELINE_TLS", str(folder))
    assert "with TLS" in asyncio.run(network.check_connections()).text
    (other / "ca.crt").replace(folder / "ca.crt")
    monkeypatch.setenv("PATH", str(tmp_path))
    status, found = examine(on="slurm")
    assert status == 2 and re.match("failed: .*signed by the ca.crt", found["connections"])
    assert found["back end"].startswith("failed")


async def test_shards(access, bus):
    async def check(secret=access.secret, advertise=None):
        service = Service("params", bus, ServeOptions(advertise=advertise), access.secret)

        async def shard(_):
            with ShardListener(service) as listener:
                await first(answer(listener), listener.accept(lambda _: asyncio.sleep(0)))

        async def answer(listener):
            service.heartbeats.update(ready=True)
            async for request in service.inbox():
                await bus.reply(request, SeatHeld(endpoint=listener.endpoint, seat=None, in_job=True))

        async def ask():
            while (
                "none running" in (result := await network.check_shards(replace(access, secret=secret))).text
            ):
                await asyncio.sleep(0.01)
            return result

        return await first(ask(), service.run(shard))

    assert (await check()).status == "ok"
    with pytest.raises(InputError, match="same PACELINE_SECRET"):
        await check(secret="another")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = await check(advertise=f"127.0.0.1:{closed.getsockname()[1]}")
    assert result.status == "warning" and "--advertise" in result.text


@pytest.mark.parametrize(
    ("count", "build", "device", "status", "advice"),
    [
        (2, "2.9.0+cu130", "auto", "ok", "CUDA has 2"),
        (2, "2.9.0+cpu", "auto", "warning", "Install a CUDA build"),
        (2, "2.9.0+cpu", "cuda", "failed", "Install a CUDA build"),
        (0, "2.9.0+cu130", "auto", "warning", "nvidia-smi"),
    ],
)
def test_gpus(monkeypatch, tmp_path, count, build, device, status, advice):
    """The driver's answer is made up."""
    for module in (machine, gpu_driver):
        monkeypatch.setattr(module, "gpus", lambda: count)
    monkeypatch.setattr(machine, "version", lambda _: build)
    monkeypatch.setattr(machine, "_NVIDIA_DEVICE", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    result = machine.check_gpu(device)
    assert result.status == status and advice in result.text
