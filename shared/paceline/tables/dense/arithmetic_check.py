"""Small computations whose bits show another processor, or another build of torch."""

import platform
import sys
from contextlib import suppress
from pathlib import Path

import torch
from torch.nn import functional

from paceline.config.optimizer import CLASSES
from paceline.tables.dense.arithmetic import block_squares, fold_into, on_one_thread
from paceline.tables.dense.fingerprint import Fingerprint
from paceline.tables.dense.optimizers import build_optimizer


def optimizer_bits(name: str, device: torch.device) -> dict[str, str]:
    """What a shard or a rank does in a step. A user's class is tried as AdamW."""
    weights, mean, other = _values(device, 3, 96, 131)
    with on_one_thread():
        fold_into(mean, [(mean, 1.0), (other, 1 / 3)])
        weights.grad = mean
        for optimizer in build_optimizer(name if name in CLASSES else "adamw", [(weights, {})]) * 2:
            optimizer.step()
        (fingerprint := Fingerprint()).add("", weights)
        return {
            f"the optimizer's step on {device.type}": fingerprint.hexdigest(
                block_squares([mean.view(-1)]).tolist()
            )
        }


def layer_bits(device: torch.device) -> dict[str, str]:
    """The usual layers, for a model that cannot be run by itself: a script's, or one under FSDP."""
    pictures, kernel, matrix = (
        _values(device, *shape).requires_grad_() for shape in ((4, 8, 16, 16), (16, 8, 3, 3), (196, 196))
    )
    with on_one_thread(), torch.enable_grad():
        rows = functional.gelu(functional.conv2d(pictures, kernel)).flatten(2) @ matrix
        rows = functional.layer_norm(rows, (196,)).tanh()
        gradients = torch.autograd.grad(
            functional.log_softmax(rows, 2).square().mean(), (pictures, kernel, matrix)
        )
    fingerprint = Fingerprint()
    for gradient in gradients:
        fingerprint.add("", gradient)
    return {f"the usual layers on {device.type}": fingerprint.hexdigest()}


def describe_environment(device: torch.device) -> dict[str, str]:
    processor = platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "processor": processor,
        "instructions": torch.backends.cpu.get_cpu_capability(),
        **({"GPU": torch.cuda.get_device_name(device)} if device.type == "cuda" else {}),
        **{
            name: str(sys.modules[name].__version__)
            for name in ("torch", "numpy", "transformers")
            if name in sys.modules
        },
    }


def _values(device: torch.device, *shape: int) -> torch.Tensor:
    """Drawn as integers, which every processor draws alike."""
    whole = torch.randint(-(2**23), 2**23, shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return (whole.float() / 2**23).to(device)
