"""Where a trainer computes, and how tensors get there and back."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch

from paceline.base.errors import InputError
from paceline.config.machine import no_such_device
from paceline.config.train import Device
from paceline.model.recipe import Batch
from paceline.tables.dense.views import typed


@dataclass(frozen=True)
class Placement:
    device: torch.device
    precision: str = "float32"

    @classmethod
    def of(cls, device: Device, precision: str = "float32") -> Self:
        """Of several GPUs it takes the one that LOCAL_RANK names, as a launcher and torchrun set it."""
        is_there = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
        kind = next(filter(is_there.get, is_there)) if device == "auto" else device
        if not is_there[kind]:
            raise no_such_device(device)
        if kind != "cuda":
            return cls(torch.device(kind), precision)
        torch.cuda.set_device(index := int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        if precision == "bfloat16" and not torch.cuda.is_bf16_supported(including_emulation=False):
            raise InputError(
                f'{torch.cuda.get_device_name()} has no bfloat16; set train.precision = "float16"'
            )
        return cls(torch.device("cuda", index), precision)

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "float32":
            return nullcontext()
        return torch.autocast(self.device.type, getattr(torch, self.precision))

    def move(self, batch: Batch) -> Batch:
        if not self.is_cuda:
            return {name: tensor.to(self.device) for name, tensor in batch.items()}
        return {name: each.pin_memory().to(self.device, non_blocking=True) for name, each in batch.items()}

    @contextmanager
    def pinned(self, memory: memoryview) -> Iterator[None]:
        """While it lasts, the GPU copies to and from this memory by itself."""
        if not (self.is_cuda and len(memory)):
            yield
            return
        runtime, address = torch.cuda.cudart(), typed(memory, "uint8").data_ptr()
        torch.cuda.check_error(int(runtime.cudaHostRegister(address, len(memory), 0)))
        try:
            yield
        finally:
            torch.cuda.synchronize()
            runtime.cudaHostUnregister(address)

    def copy_out(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """From CUDA to the CPU, the copy runs beside the work that follows, until `wait`."""
        if not self.is_cuda or target.is_cuda:
            target.copy_(source)
            return
        self._outward.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._outward):
            target.copy_(source, non_blocking=True)
        source.record_stream(self._outward)

    def copies_so_far(self) -> Callable[[], None] | None:
        """What waits for the calls of `copy_out` until now, on any thread. None if they have ended."""
        return self._outward.record_event().synchronize if self.is_cuda else None

    def wait(self) -> None:
        if self.is_cuda:
            torch.cuda.synchronize(self.device)

    @cached_property
    def _outward(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)
