"""Installs the programs that the tests of images, Compose and other Redis servers need."""

import os
import shutil
import subprocess

from paceline.launch.redis_binary import cache_folder


def from_debian(program, package=None):
    if not shutil.which(program):
        environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        subprocess.run(["apt-get", "update", "-qq"], check=True)
        install = ["apt-get", "install", "-qq", "-y", "--no-install-recommends", package or program]
        subprocess.run([*install, "-o", "DPkg::Lock::Timeout=600"], check=True, env=environment)
    return shutil.which(program)


def from_conda_forge(program, package=None):
    package = package or program
    prefix = cache_folder() / "tools" / package.replace("=", "-")
    if not (prefix / "bin" / program).exists():
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix, "--override-channels"]
        subprocess.run([*create, "--channel", "conda-forge", package], check=True)
    return prefix / "bin" / program
