"""Tells the errors of one machine from those of a recipe, which every trainer would meet."""

import errno
import re

import torch

_SIGNS = re.compile(
    r"CUDA (driver )?error|HIP error|CU(BLAS|DNN|SOLVER|SPARSE|FFT)_(STATUS_)?(ALLOC|EXEC|INTERNAL|NOT_INIT)"
    r"|out of memory|can't allocate memory|Cannot allocate memory|std::bad_alloc"
)
"""torch raises many of them as a plain RuntimeError."""


def is_device_fault(error: BaseException | None) -> bool:
    """A failed allocation or a device's error, also as the cause of another exception."""
    if error is None or "device-side assert" in str(error):  # That is a kernel's word for a wrong index.
        return False
    return (
        isinstance(error, MemoryError | torch.OutOfMemoryError | torch.AcceleratorError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (isinstance(error, RuntimeError) and _SIGNS.search(str(error)) is not None)
        or is_device_fault(error.__cause__)
    )
