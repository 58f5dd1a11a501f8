"""Refuses micro-batches for a loss whose rows depend on each other, as under in-batch negatives.

Parts add up to their batch's gradient only if the loss is a mean over rows, by the recipe's weights. That is
tried on two small parts A and B, so it needs no more memory than a micro-batch. With S for a loss times its
weight, S(AB) must be S(A) + S(B). A loss that draws random numbers gives each place its own, and so there
S(AB) + S(BA) must be S(AA) + S(BB).
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from paceline.base.errors import InputError
from paceline.data.kinds import kind_of
from paceline.data.rows import Rows
from paceline.model.determinism import seed_everything
from paceline.model.recipe import name_losses
from paceline.model.replica import Replica
from paceline.tables.sparse.keys import Floats, Keys


def check_rows_are_independent(replica: Replica, rows: Rows, micro_batch_size: int) -> None:
    half = max(min(micro_batch_size, len(rows)) // 2, 1)
    a, b = rows.between(0, half), rows.between(len(rows) - half, len(rows))
    kind, recipe = kind_of(replica.recipe.data), replica.recipe

    def total(*parts: Rows, seed: int = 0) -> float:
        ((batch, weight),) = replica.micro_batches([kind.collate(Rows.join(parts))])
        seed_everything(seed)
        loss = recipe.loss(replica.model, replica.placement.move(batch))
        mean = float(loss if isinstance(loss, torch.Tensor) else name_losses(loss)["loss"])
        return mean * weight if weight else 0.0

    with _leaving_no_trace(replica):
        whole, apart, reseeded = total(a, b), total(a) + total(b), total(a, b, seed=1)
        crossed, doubled = whole + total(b, a), total(a, a) + total(b, b)
    one, other = (whole, apart) if math.isclose(reseeded, whole, rel_tol=1e-6) else (crossed, doubled)
    is_narrow = any(
        each.element_size() < 4 for each in replica.model.parameters() if each.is_floating_point()
    )
    if math.isfinite(one + other) and not math.isclose(
        one, other, rel_tol=3e-2 if is_narrow else 1e-3, abs_tol=1e-6
    ):
        raise InputError(
            f"train.micro_batch_size would change this recipe's loss: a few rows come to {one:.4g} together "
            f"and {other:.4g} apart. Its rows depend on each other, as with in-batch negatives or a "
            "balancing loss, or `weight` is not what the loss is the mean of. Remove micro_batch_size; to "
            "save memory, lower data.batch_size and raise train.batches_per_step."
        )


@contextmanager
def _leaving_no_trace(replica: Replica) -> Iterator[None]:
    """The model is left as it was. BatchNorm is passed over, since it is meant to see only a part."""
    buffers = {name: each.clone() for name, each in replica.model.named_buffers()}
    replica.open(made_up_rows, training=False)
    with ExitStack() as hooks, torch.no_grad():
        for norm in (each for each in replica.model.modules() if isinstance(each, _BatchNorm)):
            hooks.enter_context(norm.register_forward_hook(lambda _, given, __: given[0]))
        yield
        for name, values in buffers.items():
            replica.model.get_buffer(name).copy_(values)


def made_up_rows(name: str, keys: Keys, training: bool, out: Floats) -> None:
    out[:] = np.sin((keys % 9973)[:, None] * np.arange(1, out.shape[1] + 1))
