"""A tensor's bytes, and the name of its dtype. It stands apart because it needs torch."""

import torch


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """A tensor's bytes in C order; a view of its own memory if it is contiguous and on the CPU."""
    if not tensor.numel():
        return memoryview(b"")
    plain = tensor.detach().cpu().resolve_conj().resolve_neg()
    if plain.element_size() == 1:
        plain = plain.view(torch.uint8)  # torch cannot copy its sub-byte dtypes as they are.
    return plain.contiguous().as_strided((plain.numel(),), (1,)).view(torch.uint8).numpy().data
