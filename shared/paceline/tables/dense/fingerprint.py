"""A digest of named tensors that is cheap enough to take of every batch's gradient."""

import torch
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from paceline.wire.tensors import bytes_of


class Fingerprint:
    def __init__(self) -> None:
        self._digests: list[tuple[str, int]] = []
        self._sums: list[tuple[str, torch.Tensor]] = []

    def add(self, name: str, values: torch.Tensor) -> None:
        """A GPU adds up the tensor's words, so that nothing waits for it before `hexdigest`."""
        if values.is_cpu:
            self._digests.append((name, xxh3_64_intdigest(bytes_of(values))))
        else:
            flat = values.detach().reshape(-1).view(torch.uint8)
            is_aligned = not (len(flat) % 8 or flat.storage_offset() % 8)
            self._sums.append((name, (flat.view(torch.int64) if is_aligned else flat).sum()))

    def hexdigest(self, *others: object) -> str:
        """The order of the tensors does not matter. `others` count by their `repr`."""
        sums = torch.stack([each for _, each in self._sums]).tolist() if self._sums else []
        digests = sorted([*self._digests, *zip((name for name, _ in self._sums), sums, strict=True)])
        return xxh3_64_hexdigest(repr((digests, others)).encode())
