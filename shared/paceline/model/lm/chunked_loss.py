"""The cross-entropy of a language model, which holds the logits of only so many tokens at a time.

A chunk's gradients are computed along with its loss, so nothing is computed twice. Positions that have no
label get no logits at all.
"""

from typing import Any

import torch
from torch.nn import functional

from paceline.base.errors import InputError
from paceline.data.text.token_cells import NO_LABEL
from paceline.model.lm.forward import (
    forward,
    has_further_losses,
    pretrained_in,
    probing,
    run_model,
    targets_of,
)
from paceline.model.recipe import Batch


def chunked_loss(model: Any, batch: Batch, tokens: int, *, is_packed: bool) -> torch.Tensor:
    inner, hidden = pretrained_in(model), []
    if type(head := inner.get_output_embeddings()) is not torch.nn.Linear:
        raise InputError("model.loss_chunk_tokens needs a plain linear output layer, with no adapter on it")

    def take_input(_: torch.nn.Module, given: tuple[torch.Tensor]) -> torch.Tensor:
        hidden.append(given[0])
        return given[0][:, :1].detach()

    with head.register_forward_pre_hook(take_input):
        run_model(model, batch, is_packed=is_packed)
    targets, cap = (
        targets_of(batch).flatten(),
        getattr(inner.config.get_text_config(), "final_logit_softcapping", None),
    )
    labelled = (targets != NO_LABEL).nonzero()[:, 0]
    rows, device = hidden[0].flatten(0, 1).index_select(0, labelled), targets.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else rows.dtype
    weight, bias = (
        each if each is None or torch.is_grad_enabled() else each.detach()
        for each in (head.weight, head.bias)
    )
    with torch.autocast(device, enabled=False):
        total: torch.Tensor = _SummedLoss.apply(rows, weight, bias, targets[labelled], tokens, cap, dtype)  # type: ignore[no-untyped-call]
    return total / len(labelled)


def check_chunked_loss(model: Any) -> None:
    batch = dict.fromkeys(("input_ids", "labels"), torch.tensor([[1, 2]]))
    with probing(model):
        expected = functional.cross_entropy(
            forward(model, batch, is_packed=False)[0][0], targets_of(batch)[0]
        )
        if has_further_losses(model) or not chunked_loss(model, batch, 1, is_packed=False).isclose(expected):
            raise InputError(
                f"{type(model).__name__} scales logits or has more losses; remove model.loss_chunk_tokens"
            )


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        rows: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        tokens: int,
        cap: float | None,
        dtype: torch.dtype,
    ) -> torch.Tensor:
        inputs = zip((rows, weight, bias), context.needs_input_grad, strict=False)
        of_rows, of_weight, of_bias = (
            torch.zeros_like(each) if each is not None and is_needed else None for each, is_needed in inputs
        )
        total, narrow = rows.new_zeros((), dtype=torch.float32), weight.to(dtype)
        for start in range(0, len(rows), tokens):
            chunk, wanted = rows[start : start + tokens].to(dtype), targets[start : start + tokens, None]
            logits = functional.linear(chunk, narrow, None if bias is None else bias.to(dtype)).float()
            if cap:
                logits = logits.div_(cap).tanh_().mul_(cap)
            logs = logits.log_softmax(1)
            total -= (right := logs.gather(1, wanted)).sum()
            if not any(context.needs_input_grad):
                continue
            gradient = logs.exp_().scatter_(1, wanted, right.exp() - 1)
            if cap:
                gradient *= 1 - logits.div_(cap).square_()
            if of_bias is not None:
                of_bias += gradient.sum(0)
            gradient = gradient.to(dtype)
            if of_rows is not None:
                of_rows[start : start + tokens] = gradient @ narrow
            if of_weight is not None and of_weight.dtype == dtype:
                of_weight.addmm_(gradient.T, chunk)
            elif of_weight is not None:
                of_weight += gradient.T @ chunk
        context.save_for_backward(of_rows, of_weight, of_bias)
        return total

    @staticmethod
    def backward(context: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *(None if each is None else each * scale for each in context.saved_tensors), *[None] * 4
