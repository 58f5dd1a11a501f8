"""What this machine has to compute with, found without torch."""

import ctypes
import os
import platform
from functools import cache

from paceline.base.errors import InputError
from paceline.config.train import Device

DEFAULT_THREADS = "PACELINE_DEFAULT_THREADS"
"""The variable by which a scheduled job tells a script how many cores its worker was given."""


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def gpus() -> int:
    """How many CUDA devices this process may use. The driver is asked, which heeds CUDA_VISIBLE_DEVICES."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def check_device(device: Device) -> None:
    if (device == "cuda" and not gpus()) or (device == "mps" and platform.system() != "Darwin"):
        raise no_such_device(device)


def no_such_device(device: Device) -> InputError:
    return InputError(
        f'train.device is "{device}", but torch has no such GPU here. Set it to "auto" or "cpu".'
    )
