"""Where a step's time goes, and which setting would help. No I/O.

A step is measured at its trainers. Outside their spans they had no batch: because the coordinator had
none to assign, because the shards were stepping, or else because they waited for each other.
"""

from collections.abc import Mapping
from statistics import median
from typing import Literal

from pydantic import BaseModel

from paceline.config.job import AnyJob, Job, ScriptJob
from paceline.dashboard.time_usage import TimeUsage

Cause = Literal[
    "tokenizer", "loader", "data", "trainer", "straggler", "link", "optimizer", "validation", "waiting"
]

_PHRASES = {
    "data": "waiting for data",
    "pull": "pull",
    "compute": "compute",
    "push": "push",
    "update": "optimizer",
    "validate": "validation",
    "others": "waiting for others",
}
_SMALLEST_SHARE_NAMED = 0.03
_BUSY_SHARE = 0.5
_STRAGGLER_FACTOR = 2.0
_STRAGGLER_WAIT = 0.2
_ADVICE_FOR_SCRIPTS: dict[str, tuple[Cause, str, str]] = {
    "data": ("data", "Loading the batches is the bottleneck", "raise the DataLoader's num_workers"),
    "link": ("link", "The link that carries the gradients is the bottleneck", "raise the batch size"),
    "update": ("optimizer", "The optimizer is the bottleneck", "raise the batch size"),
    "validate": ("validation", "Evaluation is the bottleneck", "evaluate less often, or on less data"),
    "others": (
        "waiting",
        "The work between batches is the bottleneck",
        "raise the batch size, or do less there",
    ),
}


class Bottleneck(BaseModel):
    cause: Cause
    sentence: str
    step_seconds: float
    shares: dict[str, float]
    """The fractions of a step's time. They add up to 1."""


def find_bottleneck(usage: TimeUsage, job: AnyJob) -> Bottleneck | None:
    if not (usage.steps and usage.service("trainer").spent):
        return None
    shares, seconds = _shares(usage, job), usage.seconds / usage.steps
    cause, finding, advice = _diagnose(usage, job, shares)
    largest = sorted(shares, key=lambda name: -shares[name])
    parts = ", ".join(f"{shares[n]:.0%} {_PHRASES[n]}" for n in largest if shares[n] >= _SMALLEST_SHARE_NAMED)
    sentence = f"{finding}: a step takes {_duration(seconds)} ({parts}); {advice}."
    sentence += _part_empty_wave(job, len(usage.members("trainer")))
    return Bottleneck(cause=cause, sentence=sentence, step_seconds=seconds, shares=shares)


def _shares(usage: TimeUsage, job: AnyJob) -> dict[str, float]:
    trainers = usage.service("trainer")
    if not job.train.applies_each_batch:  # A spare's idleness holds nothing up.
        at_work = min(trainers.seconds, usage.seconds * job.train.batches_per_step)
        trainers.seconds = max(at_work, sum(trainers.spent.values()))
    own = {name: trainers.share(name) for name in ("fetch", "validate")}
    own["compute"] = trainers.share("compute", "audit")
    own["pull"] = trainers.share("pull", "weights", "rows")
    # The last rank to come waits for the link alone. The others wait for that rank too.
    reducing = [each.share("reduce") for each in usage.members("trainer").values() if each.times["reduce"]]
    own["push"] = trainers.share("push") + min(reducing, default=0.0)
    own["update"] = trainers.share("apply", "snapshot")  # In `allreduce` mode they step by themselves.
    idle = max(1 - sum(own.values()), 0.0)
    data = min(_highest_share(usage, "coordinator", "data"), idle)
    update = min(_highest_share(usage, "params", "apply", "snapshot"), idle - data)
    others = idle - data - update
    shares = own | {"data": data + own["fetch"], "update": update + own["update"], "others": others}
    total = sum(shares[name] for name in _PHRASES)
    return {name: shares[name] / total for name in _PHRASES}


def _highest_share(usage: TimeUsage, service: str, *spans: str) -> float:
    """A member that was there for only part of the time counts for no more than that."""
    times = usage.members(service).values()
    return max((each.share(*spans) * each.seconds / usage.seconds for each in times), default=0.0)


def _diagnose(usage: TimeUsage, job: AnyJob, shares: Mapping[str, float]) -> tuple[Cause, str, str]:
    groups = {name: shares[name] for name in ("data", "compute", "update", "validate", "others")}
    groups["link"] = shares["pull"] + shares["push"]
    largest = max(groups, key=lambda name: groups[name])
    trainers = max(round(usage.service("trainer").seconds / usage.seconds), 1)
    waits_for_others = largest in ("compute", "others") and shares["others"] >= _STRAGGLER_WAIT
    if waits_for_others and (slow := _straggler(usage)):
        return "straggler", slow, "stop or replace that trainer"
    if isinstance(job, ScriptJob) and largest in _ADVICE_FOR_SCRIPTS:
        return _ADVICE_FOR_SCRIPTS[largest]
    match largest:
        case "data":
            cause, finding, advice = _diagnose_data(usage)
            if cause not in ("loader", "tokenizer") and isinstance(job, Job) and job.data.is_endless:
                return "data", "The job keeps up with its data", "it could take more records"
            return cause, finding, advice
        case "link":
            return "link", "The link that carries the parameters is the bottleneck", _link_advice(job)
        case "compute":
            return "trainer", "The trainers are the bottleneck", _compute_advice(job, trainers)
        case "update":
            shards = "" if job.train.trainers_hold_weights else "replicas.params or "
            return "optimizer", "The optimizer is the bottleneck", f"raise {shards}data.batch_size"
        case "validate":
            advice = "raise train.validate_every, or lower train.validation_batches"
            return "validation", "Validation is the bottleneck", advice
    return "waiting", "Waiting between batches is the bottleneck", _waiting_advice(job, trainers)


def _diagnose_data(usage: TimeUsage) -> tuple[Cause, str, str]:
    loader, tokenizer = usage.service("loader").share(), usage.service("tokenizer").share()
    if tokenizer >= max(loader, _BUSY_SHARE):
        return "tokenizer", "The tokenizer is the bottleneck", "raise replicas.tokenizer"
    if loader >= _BUSY_SHARE:
        return "loader", "The loader is the bottleneck", "raise replicas.loader, or use faster storage"
    advice = "no loader or tokenizer is busy, so raise data.buffer_size, or bring Redis closer"
    return "data", "The delivery of batches is the bottleneck", advice


def _straggler(usage: TimeUsage) -> str | None:
    costs = {
        member: sum(
            spent for name, spent in time.spent.items() if name not in ("validate", "reduce", "audit")
        )
        / max(time.times["compute"], 1)
        for member, time in usage.members("trainer").items()
        if time.spent.get("compute")
    }
    if len(costs) < 2:
        return None
    slowest = max(costs, key=lambda member: costs[member])
    factor = costs.pop(slowest) / median(costs.values())
    if factor < _STRAGGLER_FACTOR:
        return None
    return f"{slowest}, {factor:.1f} times as slow as the other trainers, is the bottleneck"


def _compute_advice(job: AnyJob, trainers: int) -> str:
    if job.train.applies_each_batch or trainers < job.train.batches_per_step:
        limit = "" if job.train.applies_each_batch else f", up to {job.train.batches_per_step}"
        return f"raise replicas.trainer{limit}, if there are cores or GPUs to spare"
    return "to go faster, use a faster device, or more trainers with a larger train.batches_per_step"


def _waiting_advice(job: AnyJob, trainers: int) -> str:
    batches = job.train.batches_per_step
    if job.train.applies_each_batch:
        return "raise data.batch_size, or train.max_staleness"
    if batches > trainers and batches % trainers:
        return f"set replicas.trainer to a divisor of train.batches_per_step, which is {batches}"
    return "raise data.batch_size, so that each does more"


def _part_empty_wave(job: AnyJob, trainers: int) -> str:
    batches = job.train.batches_per_step
    if not job.train.trainers_hold_weights or not 0 < trainers < batches or not (last := batches % trainers):
        return ""
    more = next(count for count in range(trainers, batches + 1) if not batches % count)
    return (
        f" The last wave of each step has batches for only {last} of {trainers} trainers. "
        f"{more} trainers would fill it, or in a new run "
        f"train.batches_per_step = {batches + trainers - last}."
    )


def _link_advice(job: AnyJob) -> str:
    if job.transport == "bus":
        return 'set transport = "auto", so that parameters need not pass through Redis'
    if job.train.mode == "geo":
        return "raise train.local_steps"
    return 'raise data.batch_size, or set train.mode = "geo", which sends parameters less often'


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"
