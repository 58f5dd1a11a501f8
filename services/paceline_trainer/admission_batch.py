"""The run's known batch on the model's first values, which a trainer can compute before it joins anyone.

It also compiles the model, if it is to be.
"""

import torch

from paceline.base.errors import InputError
from paceline.collective.audit import LIKELY_CAUSES
from paceline.data.kinds import kind_of
from paceline.data.rows import Rows
from paceline.model.determinism import seed_everything
from paceline.model.device_faults import is_device_fault
from paceline.model.replica import Replica
from paceline.tables.dense.arithmetic_check import describe_environment, layer_bits, optimizer_bits
from paceline.tables.dense.fingerprint import Fingerprint
from paceline.wire.messages.admission import Admit, Arithmetic
from paceline_trainer.malloc_tuning import return_freed_memory
from paceline_trainer.micro_batch_check import made_up_rows
from paceline_trainer.mutation_check import MutationCheck

_NAME = "the known batch"
_RAISED = "an exception"


def known_bits(replica: Replica, order: Admit) -> Arithmetic:
    """The replica has its first values, and is left as it was."""
    train, device = order.plan.train, replica.placement.device
    bits = optimizer_bits(order.plan.optimizer.name, device) if train.trainers_hold_weights else {}
    if not order.batch:
        return Arithmetic(bits=bits | layer_bits(device), environment=describe_environment(device))
    bits[_NAME] = first = _compute(replica, order, seed=0)
    if _NAME not in order.expected.bits and first != _RAISED:
        _compute(replica, order, seed=1)
        if _compute(replica, order, seed=0) != first:
            raise InputError(
                f"the recipe gives other bits when it computes the same batch again. {LIKELY_CAUSES}"
            )
    return_freed_memory()  # A step never holds all gradients at once.
    return Arithmetic(bits=bits, environment=describe_environment(device))


def _compute(replica: Replica, order: Admit, seed: int) -> str:
    """What the recipe raises here, it raises again in the first step, where the job can say more."""
    model, collate, fingerprint = replica.model, kind_of(replica.recipe.data).collate, Fingerprint()
    parts = list(map(collate, Rows.unpack(order.batch).in_parts(order.plan.train.micro_batch_size)))
    buffers = {name: each.clone() for name, each in model.named_buffers()}
    (mutations := MutationCheck()).watch(model.parameters())
    replica.open(made_up_rows, training=True)
    replica.recipe._step = 1
    seed_everything(seed)
    try:
        with mutations.checking(wholly=True):
            figures = replica.learn(parts)
        for name, parameter in model.named_parameters():
            if parameter.grad is not None:
                fingerprint.add(name, parameter.grad.to_dense())
        return replica.with_fingerprint(figures, fingerprint).fingerprint
    except Exception as error:
        if is_device_fault(error) or isinstance(error, InputError):
            raise
        return _RAISED
    finally:
        model.zero_grad()
        with torch.no_grad():
            for name, values in buffers.items():
                model.get_buffer(name).copy_(values)
