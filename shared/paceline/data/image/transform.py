"""`data.transform`: the user's own function on each picture, with the global generators seeded for it."""

import random
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image

from paceline.base.errors import InputError
from paceline.base.random_state import keeping_random_state
from paceline.base.user_code import load_function
from paceline.data.rows import NumpyArray


class SeededTransform:
    def __init__(self, spec: str) -> None:
        self._function = load_function(spec, "data.transform")

    def __call__(self, picture: Image.Image, training: bool, seed: int) -> Any:
        with _seeded(seed):
            try:
                return self._function(picture, training)
            except Exception:
                raise InputError(
                    f"data.transform raised an exception:\n{traceback.format_exc().rstrip()}"
                ) from None


def as_numbers(result: Any) -> NumpyArray:
    if not hasattr(result, "shape"):
        raise InputError(
            f"data.transform gave {type(result).__name__}; return a picture, an array, or a list of them"
        )
    return np.asarray(result).astype(np.float32)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with keeping_random_state():
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seed)
        yield
