"""`Training`, which a script makes from its data, its model and whatever else has state."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from paceline.base.errors import InputError
from paceline.checkpoint.run_folder import RunFolder
from paceline.client.loader.loader import Loader
from paceline.client.training.batches import Batches
from paceline.client.training.data_loader_batches import DataLoaderBatches
from paceline.client.training.fixed_peers import FixedPeers
from paceline.client.training.loader_batches import LoaderBatches
from paceline.client.training.peers import Peers
from paceline.client.training.script_loop import ScriptLoop
from paceline.client.training.script_state import ScriptState
from paceline.client.training.step import Evaluation, Step
from paceline.service.script_identity import declare_script, resolve_script

Data = DataLoader[Any] | Loader


class RemainingSteps:
    """A loop gets its own generator, so that `break` closes it at once, under a progress bar too."""

    def __init__(self, run: Callable[[], Iterator[Step]], total: int | None) -> None:
        self._run, self.total = run, total
        """Of the whole run, if that is known."""

    def __iter__(self) -> Iterator[Step]:
        return self._run()


class Training:
    """Runs your own loop on any number of workers, through any fault, to the same weights.

    Args:
        data: A DataLoader, or a `paceline.Loader`.
        batches_per_step: A step's gradient is the mean over this many batches, on any number of workers.
        model: It is exported to `model/model.safetensors` in the run folder.
        out: The run folder. By default, `runs/NAME` beside the script.
        seed: It decides the order of the data, and every random draw within the loop.
        threads: Of torch, in each worker. By default, the cores over `batches_per_step` at the first launch.
        checkpoint_every: In steps. By default, every 3 minutes.
        stateful: Any objects with `state_dict` and `load_state_dict`: optimizers, schedulers, other models.
    """

    def __init__(
        self,
        data: Data,
        *,
        batches_per_step: int,
        model: torch.nn.Module,
        out: str | os.PathLike[str] | None = None,
        seed: int = 0,
        threads: int | None = None,
        checkpoint_every: int | None = None,
        **stateful: Any,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise InputError(f"model is a torch.nn.Module, not a {type(model).__name__}")
        self._peers = Peers.launched or FixedPeers()
        train = {
            "batches_per_step": batches_per_step,
            "threads": threads,
            "checkpoint_every": checkpoint_every,
        }
        job = self._peers.resolve_settings(declare_script(os.fspath(out) if out else None, seed, train))
        self._job = resolve_script(job, RunFolder(job.out))
        torch.set_num_threads(self._job.train.threads or 1)
        self._state = ScriptState({"model": model, **stateful}, self._batches(data, is_training=True))
        self._loop = ScriptLoop(self._job, self._state, self._peers)

    @property
    def state(self) -> dict[str, Any]:
        """The script's own values, kept like the weights. They are restored as the loop begins."""
        return self._state.own

    @property
    def is_main(self) -> bool:
        """True in one worker. If that dies, another takes over."""
        return self._peers.is_main and not self._job.rerun_until

    @property
    def device(self) -> torch.device:
        """The model's."""
        return self._state.device

    def steps(self, steps: int | None = None, epochs: int | None = None) -> RemainingSteps:
        """The steps from where the run stands to its end, which with both lengths is the earlier."""
        self._loop.set_length(steps, epochs)
        return RemainingSteps(self._loop.run, self._loop.total_steps)

    def evaluate(self, data: Data, name: str = "validation") -> Evaluation:
        """One pass over `data`. What it logs is in the metrics under `name`, as in `validation_loss`."""
        return Evaluation(
            lambda evaluation: self._loop.evaluate(
                evaluation, lambda: self._batches(data, is_training=False), name
            )
        )

    def _batches(self, data: Data, *, is_training: bool) -> Batches:
        if isinstance(data, Loader):
            return LoaderBatches(data)
        if isinstance(data, DataLoader):
            return DataLoaderBatches(data, self._job.seed or 0, is_training=is_training)
        raise InputError(f"the data is a torch DataLoader or a paceline.Loader, not a {type(data).__name__}")
