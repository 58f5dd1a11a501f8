"""Checks of this machine's memory and GPUs."""

import os
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from paceline.channel.memory import Segment
from paceline.config.machine import check_device, gpus
from paceline.config.train import Device
from paceline_launcher.doctor.result import CheckResult

_ATTACH = """
import sys
from paceline.channel.memory import SegmentRef, attach
sys.exit(attach(SegmentRef.model_validate_json(sys.argv[1])) != b"shared")
"""
_NVIDIA_DEVICE = Path("/dev/nvidiactl")
_TCP_INSTEAD = "so parameters take TCP, which is slower"


def check_shared_memory() -> CheckResult:
    """As a trainer opens a shard's."""
    segment = Segment(6)
    segment.memory[:] = b"shared"
    if not segment.ref:
        return CheckResult("warning", f"there is no memfd_create, {_TCP_INSTEAD}. It needs Linux.")
    if subprocess.run([sys.executable, "-P", "-c", _ATTACH, segment.ref.model_dump_json()]).returncode:
        return CheckResult(
            "warning",
            f"one process cannot open another's, {_TCP_INSTEAD}. "
            "Mount /proc, and let a user read the /proc/PID/fd of its own processes.",
        )
    return CheckResult("ok", "processes of this user can share it")


def check_gpu(device: Device) -> CheckResult:
    check_device(device)
    if not gpus():
        return _without_gpu()
    try:
        build = version("torch")
    except PackageNotFoundError:
        return CheckResult(
            "warning", f"CUDA has {gpus()}, but there is no torch here. Install it where trainers run."
        )
    if build.endswith("+cpu"):
        return CheckResult(
            "failed" if device == "cuda" else "warning",
            f"CUDA has {gpus()}, but torch {build} cannot use any. Install a CUDA build of torch.",
        )
    return CheckResult("ok", f"CUDA has {gpus()}, and torch is {build}")


def _without_gpu() -> CheckResult:
    if not _NVIDIA_DEVICE.exists():
        return CheckResult(
            "ok", "no CUDA device. If there should be one, install its driver, or give a container --gpus"
        )
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return CheckResult("warning", f"CUDA_VISIBLE_DEVICES={visible!r} leaves none. Unset it to use them.")
    return CheckResult(
        "warning",
        "there is an NVIDIA device, but CUDA finds none. See what `nvidia-smi` says, "
        "and that libcuda.so.1 is installed in the driver's version.",
    )
