"""Under `train.portable`, an exact square root. MKL's starts from the processor's own estimate."""

import os
import warnings
from functools import cache

import numpy as np
import torch

from paceline.base.values import PORTABLE_FLAG


@cache
def use_portable_sqrt() -> torch.library.Library | None:
    """It lasts as long as the library, which the cache keeps."""
    if PORTABLE_FLAG not in os.environ:
        return None
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        library.impl("sqrt", _sqrt, "CPU")
        library.impl("sqrt_", lambda values: values.copy_(_sqrt(values)), "CPU")
    return library


def _sqrt(values: torch.Tensor) -> torch.Tensor:
    dtype = torch.result_type(values, 1.0)
    wide = values.detach().to(torch.promote_types(dtype, torch.float32)).resolve_conj()
    with np.errstate(invalid="ignore"):
        return torch.as_tensor(np.sqrt(wide.numpy())).to(dtype)
