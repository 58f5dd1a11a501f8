"""The parts of an overview that describe the members. No I/O."""

from collections.abc import Mapping

from paceline.bus.membership import Membership
from paceline.checkpoint.launch_record import members_of
from paceline.config.job import AnyJob
from paceline.dashboard.overview import MemberView, ServiceView
from paceline.dashboard.time_usage import TimeUsage
from paceline.wire.messages.members import Usage

_FEW_CHUNKS = 5


def describe_stages(
    membership: Membership, usage_times: TimeUsage, whole: TimeUsage, queues: Mapping[str, int], job: AnyJob
) -> tuple[ServiceView, ...]:
    def chunks(service: str, span: str) -> float:
        """A chunk may last for minutes, and then only the whole run gives a rate."""
        if (count := usage_times.service(service).times[span]) >= _FEW_CHUNKS or not whole.seconds:
            return count
        return whole.service(service).times[span] * usage_times.seconds / whole.seconds

    done = {
        "loader": (chunks("loader", "read"), "chunks"),
        "tokenizer": (chunks("tokenizer", "encode"), "chunks"),
        "trainer": (usage_times.batches, "batches"),
        "params": (usage_times.steps, "steps"),
    }
    if job.train.trainers_hold_weights and not whole.service("params").spent:
        del done["params"]  # It has work only where there are sparse tables.
    if not job.replicas.loader:  # A script loads its own data.
        done = {"trainer": done["trainer"]}
    return tuple(
        ServiceView(
            service=service,
            replicas=len(membership.working(service)),
            rate=count / usage_times.seconds if usage_times.seconds else None,
            unit=unit,
            busy=usage_times.service(service).share() if usage_times.members(service) else None,
            queue=queues.get(service),
        )
        for service, (count, unit) in done.items()
    )


def describe_members(
    membership: Membership, usage_times: TimeUsage, usages: Mapping[str, Usage], restarts: Mapping[str, int]
) -> tuple[MemberView, ...]:
    views = []
    for member in members_of(membership):
        if member.service != "launcher":
            usage, account = usages.get(member.id), usage_times.members(member.service).get(member.id)
            busy = account.share() if account and member.service != "coordinator" else None
            memory = usage.memory if usage else None
            views.append(MemberView(**dict(member), restarts=restarts[member.id], memory=memory, busy=busy))
    return tuple(views)
