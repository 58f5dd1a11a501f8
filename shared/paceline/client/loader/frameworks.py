"""Tells which framework's loop is reading a Loader, since none of them says so, and each takes it otherwise.

- accelerate reads a step ahead, in the main process alone, and divides each step's rows itself.
- transformers' Trainer does that too. It batches rows, and resumes by skipping steps from the start.
- Lightning reads a batch ahead, unless `limit_train_batches` tells it where an epoch ends. Within an epoch it
  restores the state of the object that it was given.
"""

import sys
from dataclasses import dataclass
from traceback import walk_stack
from typing import Any

_LIGHTNING = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")

_DATA_LOADER = "torch.utils.data.dataloader"
_CALLERS = ("accelerate.data_loader", "transformers.trainer", "fetchers", "fit_loop", _DATA_LOADER)


@dataclass(frozen=True)
class Framework:
    """The defaults describe a plain loop."""

    reads_ahead: bool = False
    divides: bool = False
    """It shares out the rows among its processes, so it needs all of them."""
    batches_per_step: int = 1
    wants_rows: bool = False
    evaluates: bool = False
    """Each pass is to give the same whole epoch."""
    counts_steps: bool = False
    """Each pass is to start at the same place, and go on without end."""
    epoch: int = 0
    """The one that it has come to, if it tells."""
    lost_position: bool = False
    """It resumes from a checkpoint that cannot hold this Loader's state."""


def calling_framework() -> Framework:
    owners: dict[str, Any] = {}
    evaluates = False
    for frame, _ in walk_stack(sys._getframe()):
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if module.startswith(_LIGHTNING):
            module = module.rpartition(".")[2]
            evaluates |= module in ("evaluation_loop", "prediction_loop")
        evaluates |= (module, function) == ("transformers.trainer", "evaluation_loop")
        if module in _CALLERS:
            owners[module] = frame.f_locals.get("self", owners.get(module))
    if (prepared := owners.get("accelerate.data_loader")) is not None:
        joins = hasattr(prepared, "state") and not prepared.split_batches
        wants_rows = prepared.batch_size is not None
        return Framework(
            reads_ahead=True,
            divides=True,
            batches_per_step=prepared.state.num_processes if joins and not wants_rows else 1,
            wants_rows=wants_rows,
            evaluates=evaluates,
            counts_steps="transformers.trainer" in owners and not evaluates,
        )
    fetcher = owners.get("fetchers")
    reads_ahead = bool(getattr(fetcher, "prefetch_batches", 0)) and getattr(fetcher, "length", None) is None
    if (fit := owners.get("fit_loop")) is None or evaluates:
        return Framework(reads_ahead=reads_ahead, evaluates=evaluates)
    epochs = fit.epoch_progress.current
    is_lost = fit.restarting and epochs.processed < epochs.started and _DATA_LOADER in owners
    return Framework(reads_ahead=reads_ahead, epoch=epochs.processed, lost_position=is_lost)
