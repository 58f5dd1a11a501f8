"""Builds the images with buildah, and runs commands in them under chroot: that takes no container engine.

The base is Debian with Python, from debootstrap. Set IMAGE_CACHE to a folder to keep it and the layers.
Where overlays cannot be mounted, set STORAGE_DRIVER=vfs, which copies the whole image at every step.
"""

import ast
import json
import os
import re
import shlex
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.bus.servers import Servers
from tests.deploy.real.served_run import served_run
from tests.deploy.real.tools import from_debian
from tests.ports import free_port
from tests.server.harness import Server
from tests.system.harness import Results, running, wait_until, write_job

pytestmark = pytest.mark.timeout(3600)

LIGHT = ["loader", "tokenizer", "coordinator"]
BASE = "localhost/paceline-test-base"


class Buildah:
    def __init__(self, folder):
        self.folder = folder
        places = [f"--root={folder}/storage", f"--runroot={folder}/run"]
        driver = os.environ.get("STORAGE_DRIVER", "overlay")
        self.command = [from_debian("buildah"), *places, f"--storage-driver={driver}"]

    def __call__(self, *arguments):
        command = [*self.command, *map(str, arguments)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    def settings(self, image):
        return json.loads(self("inspect", "--type=image", image))["Docker"]["config"]

    @contextmanager
    def container(self, image, *mounts):
        """Gives the start of a command line that runs something in the image, behind its entry point."""
        name = self("from", "--pull-never", image)
        try:
            volumes = [f"--volume={mount}" for mount in mounts]
            entry = self.settings(image)["Entrypoint"]
            yield [*self.command, "run", "--isolation=chroot", *volumes, name, "--", *entry]
        finally:
            self("rm", name)


def pip_setting(name):
    listed = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True)
    values = re.findall(rf"^(?::env:|global)\.{name}=(.*)$", listed.stdout, re.MULTILINE)
    return ast.literal_eval(values[0]).split() if values else []


def make_base(buildah):
    """It reaches packages as this machine does."""
    if not (root := buildah.folder / "debian").exists():
        include = "--include=python3,python3-venv,ca-certificates"
        subprocess.run(
            [from_debian("debootstrap"), "--variant=minbase", include, "bookworm", root], check=True
        )
    shutil.copy(ssl.get_default_verify_paths().cafile, root / "etc/ssl/machine.crt")
    settings = [f"--env={name}=/etc/ssl/machine.crt" for name in ("SSL_CERT_FILE", "PIP_CERT")]
    for index in pip_setting("index-url"):
        settings += [f"--env={name}={index}" for name in ("PIP_INDEX_URL", "UV_DEFAULT_INDEX")]
    name = buildah("from", "scratch")
    buildah("copy", "--quiet", name, root, "/")
    buildah("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", *settings, name)
    buildah("commit", "--quiet", "--rm", "--format=docker", name, BASE)


@pytest.fixture(scope="module")
def buildah(pytestconfig):
    with tempfile.TemporaryDirectory(prefix="paceline-images-") as scratch:
        buildah = Buildah(Path(os.environ.get("IMAGE_CACHE", scratch)))
        if BASE not in buildah("images", "--format={{.Name}}"):
            make_base(buildah)
        build = [*buildah.command, "bud", "--layers", "--isolation=chroot", "--pull-never", "--format=docker"]
        arguments = [f"BASE={BASE}", "PACKAGES=tomlkit", "TORCH_PACKAGES=peft"]
        if wheels := [
            each for each in pip_setting("find-links") if any(Path(each).glob("torch-*+cpu-*.whl"))
        ]:
            build.append(f"--volume={wheels[0]}:/wheels:ro")
            arguments.append("TORCH_WHEELS=/wheels")
        make = ["make", "images", f"BUILD={shlex.join(build)}", *arguments]
        subprocess.run(make, cwd=pytestconfig.rootpath, check=True)
        yield buildah


@pytest.fixture
def folder():
    """One that the images' user may write to."""
    with tempfile.TemporaryDirectory() as name:
        os.chown(name, 1000, 1000)
        yield Path(name)


def output_of(*command):
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0, result.stdout
    return result.stdout


def on_loopback(command, port):
    """The images share this machine's network here."""
    return [
        each.replace("0.0.0.0", "127.0.0.1").replace("8080", str(port)).replace("7100", "0")
        for each in command
    ]


def terminate(process):
    (init,) = [each for each in psutil.Process(process.pid).children(True) if each.name() == "tini"]
    assert init.uids().real == 1000
    init.send_signal(signal.SIGTERM)
    return process.wait(60)


def test_the_demo_trains_inside_the_full_image(buildah, folder):
    with buildah.container("paceline", f"{folder}:/runs") as inside:
        printed = output_of(*inside, *buildah.settings("paceline")["Cmd"], "train.steps=60")
        assert "peft" in output_of(*inside, "pip", "list")
    results = Results(folder / "demo")
    assert (results.summary["state"], results.summary["steps"]) == ("succeeded", 60)
    assert results.metrics[-1]["loss"] < 0.7 * results.metrics[0]["loss"]
    assert "A sample" in printed and (folder / "demo/summary.json").stat().st_uid == 1000


@pytest.mark.parametrize("service", [*LIGHT, "params", "trainer"])
def test_an_images_own_command_turns_healthy_and_leaves_on_sigterm(buildah, folder, tmp_path, service):
    settings = buildah.settings(f"paceline-{service}")
    port = free_port()
    write_job(folder)
    with (
        Servers(tmp_path) as servers,
        buildah.container(f"paceline-{service}", f"{folder}:/job") as inside,
        (log := tmp_path / "log").open("w") as output,
    ):
        installed = output_of(*inside, "pip", "list").split()
        assert "tomlkit" in installed and ("torch" in installed) == (service not in LIGHT)
        inside.insert(inside.index("run") + 1, f"--env=PACELINE_REDIS_URL={servers.url(servers.start())}")
        inside.insert(inside.index("run") + 1, "--env=PACELINE_SECRET=secret")
        with running([*inside, *on_loopback(settings["Cmd"], port)], stdout=output, stderr=output) as process:
            wait_until(lambda: "ready, in job" in log.read_text() or process.poll() is not None, "the start")
            assert process.poll() is None, log.read_text()
            health = on_loopback(settings["Healthcheck"]["Test"][1:], port)
            output_of(*inside, *health)
            assert terminate(process) == 0, log.read_text()
        with socket.socket() as closed:
            closed.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            closed.bind(("127.0.0.1", port))
            assert subprocess.run([*inside, *health], capture_output=True).returncode == 1


def test_the_servers_image_answers_from_a_run_that_it_cannot_write_to(buildah, folder):
    record, expected = served_run(folder / "job")
    settings, port = buildah.settings("paceline-server"), free_port()
    with (
        buildah.container("paceline-server", f"{folder}:/runs:ro") as inside,
        running([*inside, *on_loopback(settings["Cmd"], port)]) as process,
    ):
        (server := Server(process, port)).until_step(40)
        assert server.predict([record]) == expected
        output_of(*inside, *on_loopback(settings["Healthcheck"]["Test"][1:], port))
        assert terminate(process) == 0
