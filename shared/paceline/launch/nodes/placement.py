"""Which services run on which of a job's equal nodes, and the resources that a node needs. No I/O.

Node 0 is the head, and has the coordinators. The replicas of each other service go to the nodes
in turn, trainers from the last node backwards, so that the head gets the fewest.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from paceline.config.launch import SERVICES, LaunchConfig, mebibytes
from paceline.config.train import ScriptTrainConfig, TrainConfig

HEAD = "coordinator"
"""The service whose node is the head."""


class NodeResources(NamedTuple):
    cpus: int
    mebibytes: int
    """0 if no service says."""
    gpus: int


def share_of(replicas: Mapping[str, int], rank: int, nodes: int) -> dict[str, int]:
    def count_here(service: str, count: int) -> int:
        if service == HEAD:
            return 0 if rank else count
        return len(range(nodes - 1 - rank if service == "trainer" else rank, count, nodes))

    return {service: count_here(service, count) for service, count in replicas.items()}


def needs_of(config: LaunchConfig, replicas: Mapping[str, int], nodes: int) -> NodeResources:
    """Where a service does not say, each trainer counts for one core, and a node's others for one in all."""
    each = [_node_needs(config, share_of(replicas, rank, nodes)) for rank in range(nodes)]
    return NodeResources(*map(max, zip(*each, strict=True)))


def _node_needs(config: LaunchConfig, share: Mapping[str, int]) -> NodeResources:
    asked = [(name, config.resources(name)) for name in SERVICES for _ in range(share.get(name, 0))]
    cpus = sum(own.cpus or int(name == "trainer") for name, own in asked)
    cpus += any(name != "trainer" and not own.cpus for name, own in asked)
    memory = sum(mebibytes(own.memory) for _, own in asked if own.memory)
    return NodeResources(max(math.ceil(cpus), 1), memory, sum(own.gpus for _, own in asked))


def describe_replicas(replicas: Mapping[str, int]) -> str:
    return ", ".join(f"{service}={count}" for service, count in replicas.items() if count)


def spares_warning(trainers: int, train: TrainConfig) -> str | None:
    """In `async` mode every batch is a step of its own, so all trainers work."""
    is_unknown = isinstance(train, ScriptTrainConfig) and "batches_per_step" not in train.model_fields_set
    if trainers <= train.batches_per_step or train.applies_each_batch or is_unknown:
        return None
    return (
        f"a step has {train.batches_per_step} batches (train.batches_per_step), "
        f"so {trainers - train.batches_per_step} of the {trainers} trainers are spares"
    )
