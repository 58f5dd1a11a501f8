"""Attention over each document of a packed row by itself, with no mask and no work across their edges.

torch has one kernel for that on CUDA from Ampere on, in 16 bits, for runs that need not repeat their bits.
Elsewhere each document gets a call.
"""

from itertools import pairwise
from typing import Any

import torch
import transformers
from torch.nn import functional

from paceline.base.errors import InputError
from paceline.model.lm.forward import VARLEN, forward, probing

_HAS_KERNEL = torch.__version__ >= "2.11"


def use_varlen_attention(model: Any, longest: int) -> None:
    """It is refused unless it gives the logits of the model's own attention."""
    transformers.AttentionInterface.register(VARLEN, torch.compiler.disable(_attend))
    positions = torch.tensor([[0, 1, 2, 0, 1], [0, 0, 1, 2, 3]])[:, :longest]
    batch = {"input_ids": torch.arange(positions.numel()).view_as(positions), "position_ids": positions}
    with probing(model):
        expected = forward(model, batch, is_packed=True)[0]
    model.config._attn_implementation = VARLEN
    with probing(model):
        found = forward(model, batch, is_packed=True)[0]
    config = model.config.get_text_config()
    is_local = any(
        (getattr(config, key, None) or longest) < longest
        for key in ("sliding_window", "attention_chunk_size")
    )
    if (
        is_local
        or getattr(config, "attn_logit_softcapping", None)
        or not torch.allclose(found, expected, atol=1e-5 * float(expected.abs().max()))
    ):
        raise InputError(
            f"{type(model).__name__} has more than plain causal attention; remove model.attention"
        )


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    dropout: float = 0.0,
    scaling: float | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """From [rows, heads, length, width] to [rows, length, heads, width], as transformers has it."""
    rows, heads, length, _width = query.shape
    if key.shape[1] < heads:
        key, value = (each.repeat_interleave(heads // each.shape[1], 1) for each in (key, value))
    options: Any = {"dropout_p": dropout, "scale": scaling, "is_causal": length > 1}
    if cu_seq_lens_q is None:  # While sampling.
        return functional.scaled_dot_product_attention(query, key, value, **options).transpose(1, 2), None
    inputs = [each.transpose(1, 2).flatten(0, 1).to(value.dtype) for each in (query, key, value)]
    sizes = [stop - start for start, stop in pairwise(cu_seq_lens_q.tolist())]
    if _fits_kernel(value, dropout):
        from torch.nn.attention.varlen import varlen_attn

        bounds = cu_seq_lens_q, cu_seq_lens_q, max(sizes), max(sizes)
        result: Any = varlen_attn(
            inputs[0], inputs[1], inputs[2], *bounds, scale=scaling, window_size=(-1, 0)
        )
    else:
        documents = zip(*(each.transpose(0, 1)[None].split(sizes, 2) for each in inputs), strict=True)
        result = torch.cat(
            [
                functional.scaled_dot_product_attention(*each, **options)[0].transpose(0, 1)
                for each in documents
            ]
        )
    return result.unflatten(0, (rows, length)), None


def _fits_kernel(value: torch.Tensor, dropout: float) -> bool:
    if not (_HAS_KERNEL and value.is_cuda and value.element_size() == 2) or dropout:
        return False
    # Its backward pass adds in any order.
    is_allowed = not torch.are_deterministic_algorithms_enabled()
    return is_allowed and torch.cuda.get_device_capability(value.device) >= (8, 0)
