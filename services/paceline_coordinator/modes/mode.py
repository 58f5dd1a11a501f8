"""The state machines that coordinate each mode of training, as one object for each."""

from collections.abc import Callable
from dataclasses import dataclass

from paceline.config.job import Job
from paceline.config.tensor_spec import TensorSpec
from paceline.config.train import TrainConfig
from paceline.wire.messages.training import JobPlan
from paceline_coordinator.modes.allreduce import GroupDealer, WaveUpdates
from paceline_coordinator.modes.asynchronous import AsyncUpdates
from paceline_coordinator.modes.geo_sgd import GeoUpdates
from paceline_coordinator.modes.group_recovery import GroupRecovery, ReplicatedRecovery
from paceline_coordinator.modes.synchronous import RoundUpdates
from paceline_coordinator.protocol.batch_dealer import Dealer, DealerProtocol
from paceline_coordinator.protocol.recovery import Recovery
from paceline_coordinator.protocol.update_policy import UpdatePolicy

_Stepping = tuple[str, tuple[TensorSpec, ...]]


def _own_optimizer(job: Job, name: str, tensors: tuple[TensorSpec, ...]) -> _Stepping:
    return name, tensors


def _outer_optimizer(job: Job, name: str, tensors: tuple[TensorSpec, ...]) -> _Stepping:
    outer = {"optimizer": job.train.outer_arguments}
    return "sgd", tuple(each.model_copy(update=outer) if each.role == "trained" else each for each in tensors)


@dataclass(frozen=True)
class CoordinatorMode:
    updates: type[UpdatePolicy]
    dealer: Callable[[JobPlan, str], DealerProtocol] = Dealer
    recovery: type[Recovery] = Recovery
    stepping: Callable[[Job, str, tuple[TensorSpec, ...]], _Stepping] = _own_optimizer
    """From the job's optimizer and its arguments, those with which the holders step."""


_MODES = {
    "sync": CoordinatorMode(RoundUpdates),
    "async": CoordinatorMode(AsyncUpdates),
    "geo": CoordinatorMode(GeoUpdates, stepping=_outer_optimizer),
    "allreduce": CoordinatorMode(WaveUpdates, GroupDealer, ReplicatedRecovery),
}
_SHARDED = CoordinatorMode(WaveUpdates, GroupDealer, GroupRecovery)


def mode_of(train: TrainConfig) -> CoordinatorMode:
    return _SHARDED if train.shards_the_model else _MODES[train.mode]
