"""A language model's forward pass on the job's rows, and the trials of whether it suits them.

Documents that share a row stay apart only if transformers gets `position_ids`, no cache and no attention
mask, and under flash attention only if the batch is one row. Some architectures mix them even so, and some
let a token see those after it, without a warning.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import transformers

from paceline.base.errors import InputError
from paceline.data.text.token_cells import NO_LABEL
from paceline.model.recipe import Batch

VARLEN = "paceline_varlen"
_FURTHER_LOSSES = ("output_router_logits", "z_loss_coefficient")
"""The settings under which transformers adds a term of the architecture's own to the loss."""


def forward(model: Any, batch: Batch, *, is_packed: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The logits, and transformers' whole loss if that has more terms, as for a mixture of experts."""
    outputs = run_model(model, batch, is_packed=is_packed)
    return outputs.logits.reshape(*batch["input_ids"].shape, -1), getattr(outputs, "loss", None)


def run_model(model: Any, batch: Batch, *, is_packed: bool) -> Any:
    inner, has_more = pretrained_in(model), "labels" in batch and has_further_losses(model)
    # Padding comes last in its row and has no labels, so only the further terms need its mask.
    names = ["input_ids", *["position_ids"] * is_packed, *["labels", "attention_mask"] * has_more]
    is_one_row = is_packed and inner is not None and _has_flash_attention(inner.config)
    inputs = {name: batch[name].reshape(1, -1) if is_one_row else batch[name] for name in names}
    if is_packed and inner is not None and inner.config._attn_implementation == VARLEN:
        inputs["cu_seq_lens_q"] = _document_edges(batch["position_ids"])
    with _hiding_mask(inner) if has_more and is_packed else nullcontext():
        return model(**inputs, use_cache=False)


def targets_of(batch: Batch) -> torch.Tensor:
    """Shifting the labels, not the logits, spares a copy of the largest tensor."""
    return torch.nn.functional.pad(batch["labels"][..., 1:], (0, 1), value=NO_LABEL)


def _document_edges(positions: torch.Tensor) -> torch.Tensor:
    """Over all rows, end to end."""
    return torch.nn.functional.pad(positions.flatten(), (0, 1)).eq(0).nonzero()[:, 0].int()


def has_further_losses(model: torch.nn.Module) -> bool:
    config = inner.config.get_text_config() if (inner := pretrained_in(model)) else None
    return any(getattr(config, key, None) for key in _FURTHER_LOSSES)


def check_attention(model: Any, longest: int, *, is_packed: bool) -> None:
    size, name = min(max(longest // 2, 1), 4), type(model).__name__
    with probing(model):
        if not _is_unmoved(
            model, [[3] * size + [last] * size for last in (1, 2)], slice(size), is_packed=False
        ):
            raise InputError(
                f"{name} lets each token see those after it, as an encoder does, so it would only learn to "
                "copy them. Choose a causal model, or set is_decoder = true in model.config if it has that."
            )
        rows = [[first] * size + [3] * size for first in (1, 2)]
        if is_packed and not _is_unmoved(model, rows, slice(size, None), is_packed=True):
            raise InputError(
                f"{name} lets the documents in a packed row attend to each other. "
                'Set data.packing = "pad", or "concat" if that is acceptable.'
            )


def _is_unmoved(model: Any, rows: list[list[int]], half: slice, *, is_packed: bool) -> bool:
    """Whether the half that two rows share has the same logits in both. Packed, a half is a document."""
    positions = torch.arange(len(rows[0]) // 2).repeat(2)[None]
    one, other = (
        forward(model, {"input_ids": torch.tensor([row]), "position_ids": positions}, is_packed=is_packed)[0][
            0, half
        ]
        for row in rows
    )
    return torch.allclose(one, other, rtol=0, atol=1e-5 * float(one.abs().max()))


@contextmanager
def probing(model: Any) -> Iterator[None]:
    """On the CPU, which has no flash attention."""
    own = model.config._attn_implementation
    is_flash = _has_flash_attention(model.config)
    model.eval()
    if is_flash:
        model.config._attn_implementation = "eager"
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        yield
    if is_flash:
        model.config._attn_implementation = own


@contextmanager
def _hiding_mask(model: Any) -> Iterator[None]:
    """From the layers, which would take it in place of the documents' edges."""
    hook = model.base_model.register_forward_pre_hook(
        lambda _, values, named: (values, named | {"attention_mask": None}), with_kwargs=True
    )
    with hook:
        yield


def pretrained_in(model: torch.nn.Module) -> Any:
    return next((each for each in model.modules() if isinstance(each, transformers.PreTrainedModel)), None)


def _has_flash_attention(config: Any) -> bool:
    return "flash" in str(getattr(config, "_attn_implementation", ""))
