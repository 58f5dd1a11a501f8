"""Where a step's time goes, and which setting would help. No I/O.

A step is seen from its trainers. What their spans leave over is time in which they had no batch: because the
coordinator had none to deal, because the shards were stepping, or else because they waited for each other.
"""

from collections.abc import Mapping
from statistics import median
from typing import Literal

from pydantic import BaseModel

from paceline.config.job import Job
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
_WORTH_NAMING = 0.03
_BUSY = 0.5
_STRAGGLER_FACTOR = 2.0
_STRAGGLER_WAIT = 0.2


class Bottleneck(BaseModel):
    cause: Cause
    sentence: str
    step_seconds: float
    shares: dict[str, float]
    """Of a step's time. They add up to 1."""


def find_bottleneck(ledger: TimeUsage, job: Job) -> Bottleneck | None:
    if not (ledger.steps and ledger.service("trainer").spent):
        return None
    shares, seconds = _shares(ledger, job), ledger.seconds / ledger.steps
    cause, verdict, advice = _diagnose(ledger, job, shares)
    largest = sorted(shares, key=lambda name: -shares[name])
    parts = ", ".join(f"{shares[n]:.0%} {_PHRASES[n]}" for n in largest if shares[n] >= _WORTH_NAMING)
    sentence = f"{verdict}: a step takes {_duration(seconds)} ({parts}); {advice}."
    return Bottleneck(cause=cause, sentence=sentence, step_seconds=seconds, shares=shares)


def _shares(ledger: TimeUsage, job: Job) -> dict[str, float]:
    trainers = ledger.service("trainer")
    if job.train.mode != "async":  # A spare's idleness holds nothing up.
        at_work = min(trainers.seconds, ledger.seconds * job.train.batches_per_step)
        trainers.seconds = max(at_work, sum(trainers.spent.values()))
    own = {name: trainers.share(name) for name in ("fetch", "compute", "validate")}
    own["pull"] = trainers.share("pull", "rows")
    # The last rank to come waits for the link alone. The others wait for that rank too.
    reducing = [each.share("reduce") for each in ledger.members("trainer").values() if each.times["reduce"]]
    own["push"] = trainers.share("push") + min(reducing, default=0.0)
    own["update"] = trainers.share("apply", "snapshot")  # In `allreduce` mode they step by themselves.
    idle = max(1 - sum(own.values()), 0.0)
    data = min(_highest_share(ledger, "coordinator", "data"), idle)
    update = min(_highest_share(ledger, "params", "apply", "snapshot"), idle - data)
    shares = own | {
        "data": data + own["fetch"],
        "update": update + own["update"],
        "others": idle - data - update,
    }
    total = sum(shares[name] for name in _PHRASES)
    return {name: shares[name] / total for name in _PHRASES}


def _highest_share(ledger: TimeUsage, service: str, *spans: str) -> float:
    """A member that was there for only part of the time counts for no more than that."""
    accounts = ledger.members(service).values()
    return max((each.share(*spans) * each.seconds / ledger.seconds for each in accounts), default=0.0)


def _diagnose(ledger: TimeUsage, job: Job, shares: Mapping[str, float]) -> tuple[Cause, str, str]:
    groups = {name: shares[name] for name in ("data", "compute", "update", "validate", "others")}
    groups["link"] = shares["pull"] + shares["push"]
    largest = max(groups, key=lambda name: groups[name])
    trainers = max(round(ledger.service("trainer").seconds / ledger.seconds), 1)
    if (
        largest in ("compute", "others")
        and shares["others"] >= _STRAGGLER_WAIT
        and (slow := _straggler(ledger))
    ):
        return "straggler", slow, "stop or replace that trainer"
    match largest:
        case "data":
            return _blame_data(ledger)
        case "link":
            return "link", "The link that carries the parameters is the bottleneck", _link_advice(job)
        case "compute":
            return "trainer", "The trainers are the bottleneck", _compute_advice(job, trainers)
        case "update":
            advice = (
                "data.batch_size" if job.train.mode == "allreduce" else "replicas.params or data.batch_size"
            )
            return "optimizer", "The optimizer is the bottleneck", f"raise {advice}"
        case "validate":
            advice = "raise train.validate_every, or lower train.validation_batches"
            return "validation", "Validation is the bottleneck", advice
    return "waiting", "Waiting between batches is the bottleneck", _waiting_advice(job, trainers)


def _blame_data(ledger: TimeUsage) -> tuple[Cause, str, str]:
    loader, tokenizer = ledger.service("loader").share(), ledger.service("tokenizer").share()
    if tokenizer >= max(loader, _BUSY):
        return "tokenizer", "The tokenizer is the bottleneck", "raise replicas.tokenizer"
    if loader >= _BUSY:
        return "loader", "The loader is the bottleneck", "raise replicas.loader, or use faster storage"
    advice = "no loader or tokenizer is busy, so raise data.buffer_size, or bring Redis closer"
    return "data", "The delivery of batches is the bottleneck", advice


def _straggler(ledger: TimeUsage) -> str | None:
    costs = {
        member: sum(spent for name, spent in account.spent.items() if name not in ("validate", "reduce"))
        / max(account.times["compute"], 1)
        for member, account in ledger.members("trainer").items()
        if account.spent.get("compute")
    }
    if len(costs) < 2:
        return None
    slowest = max(costs, key=lambda member: costs[member])
    factor = costs.pop(slowest) / median(costs.values())
    if factor < _STRAGGLER_FACTOR:
        return None
    return f"{slowest}, {factor:.1f} times as slow as the other trainers, is the bottleneck"


def _compute_advice(job: Job, trainers: int) -> str:
    if job.train.mode == "async" or trainers < job.train.batches_per_step:
        limit = "" if job.train.mode == "async" else f", up to {job.train.batches_per_step}"
        return f"raise replicas.trainer{limit}, if there are cores or GPUs to spare"
    return "to go faster, use a faster device, or more trainers with a larger train.batches_per_step"


def _waiting_advice(job: Job, trainers: int) -> str:
    batches = job.train.batches_per_step
    if job.train.mode == "async":
        return "raise data.batch_size, or train.max_staleness"
    if batches > trainers and batches % trainers:
        return f"set replicas.trainer to a divisor of train.batches_per_step, which is {batches}"
    return "raise data.batch_size, so that each does more"


def _link_advice(job: Job) -> str:
    if job.transport == "bus":
        return 'set transport = "auto", so that parameters need not pass through Redis'
    if job.train.mode == "geo":
        return "raise train.local_steps"
    return 'raise data.batch_size, or set train.mode = "geo", which sends parameters less often'


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"
