"""What makes a batch's result a pure function of its inputs: its seed, and kernels that repeat."""

import hashlib
import os
import random

import numpy as np
import torch


def batch_seed(seed: int, kind: str, number: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {kind} {number}".encode()).digest()[:8], "little")


def seed_everything(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    elif torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def use_deterministic_kernels(device: torch.device) -> None:
    """CUDA's quickest kernels add in any order. An operation that has no other kernel now raises."""
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
        torch.use_deterministic_algorithms(True)
