import pytest

from paceline.bus.membership import Membership
from paceline.collective.audit import ComputedWrongly
from paceline.wire.messages.group import Joined, Mustered
from paceline.wire.messages.members import Heartbeat
from paceline.wire.messages.scripts import ScriptStatus, Steer
from paceline.wire.messages.shards import Fence, Position
from paceline_coordinator.modes.group_recovery import ReplicatedRecovery
from paceline_coordinator.protocol.actions import Ask, GroupBroken, Regroup
from paceline_coordinator.protocol.recovery_history import RecoveryHistory, RestorePoint
from paceline_coordinator.protocol.script_steering import ScriptSteering
from tests.protocol.simulated_job import pinned_run

GENERATION = 2
WORKERS = ("main", "other")


def send_heartbeat(membership, worker, **state):
    membership.observe(Heartbeat(member=worker, service="trainer", host="", pid=0, ready=True, **state), 0)


@pytest.fixture
def membership():
    membership = Membership()
    for worker in WORKERS:
        send_heartbeat(membership, worker)
    return membership


@pytest.fixture
def recovery(membership):
    run, fence = pinned_run("allreduce", len(WORKERS), 1), Fence(generation=GENERATION, coordinator="")
    recovery = ReplicatedRecovery(run, fence, "", RestorePoint(), RecoveryHistory(0), membership)
    for answer in (Mustered(), Joined()):
        for ask in (action for action in recovery.advance(0) if isinstance(action, Ask)):
            recovery.on_message(ask, answer)
    recovery.advance(0)
    assert recovery.is_ready and recovery.plan.ranks == WORKERS
    return recovery


@pytest.fixture
def steering(recovery):
    return ScriptSteering(recovery)


def report(steering, workers, phase, step, saved_step=0, generation=GENERATION, **more):
    place = {"generation": generation, "position": Position(step=step), "saved_step": saved_step}
    for worker in workers:
        steering.on_message(ScriptStatus(shard=worker, phase=phase, **place, **more))


def to_all(request):
    return [(worker, Steer(generation=GENERATION, request=request)) for worker in WORKERS]


def test_an_order_is_repeated_at_intervals_and_a_new_one_goes_out_at_once(steering):
    assert steering.advance(0) == to_all("train")
    assert steering.advance(0.01) == []
    assert steering.advance(1) == to_all("train")
    steering.halting = True
    assert steering.advance(1.01) == to_all("stop")


def test_each_wish_for_a_checkpoint_is_passed_on_once(steering):
    steering.wants_checkpoint = True
    assert steering.advance(0) == to_all("checkpoint")
    steering.wants_checkpoint = True
    assert steering.advance(0.01) + steering.advance(1) == to_all("checkpoint")
    assert steering.advance(2) == to_all("train")


def test_the_job_stands_where_its_furthest_worker_does(steering, recovery):
    report(steering, ["main"], "training", 5, saved_step=3)
    report(steering, ["other"], "training", 4)
    assert (steering.position.step, recovery.position.step, steering.saved_step) == (5, 5, 3)


def test_an_earlier_generation_is_not_heard(steering):
    report(steering, WORKERS, "waiting", 5, saved_step=5, generation=GENERATION - 1)
    assert steering.advance(0) == to_all("train")
    assert (steering.position.step, steering.saved_step) == (0, 0)


@pytest.mark.parametrize(("worker", "state"), [("newcomer", {}), ("other", {"leaving": True})])
def test_the_members_change_once_all_wait(steering, membership, worker, state):
    send_heartbeat(membership, worker, **state)
    assert steering.advance(0) == to_all("pause")
    report(steering, ["main", "main"], "waiting", 5, saved_step=5)
    report(steering, ["other"], "training", 4)
    assert steering.advance(1) == to_all("pause")
    report(steering, ["other"], "waiting", 5)
    assert not steering.is_halted
    with pytest.raises(Regroup, match="changing its members"):
        steering.advance(1)


def test_workers_that_all_leave_are_stopped(steering, membership):
    for worker in WORKERS:
        send_heartbeat(membership, worker, leaving=True)
    assert steering.advance(0) == to_all("stop")
    report(steering, WORKERS, "waiting", 5, saved_step=5)
    assert steering.is_halted


def test_a_stop_counts_once_all_wait_with_a_checkpoint_of_their_step(steering):
    steering.halting = steering.wants_checkpoint = True
    report(steering, ["main"], "waiting", 5, saved_step=5)
    assert not steering.is_halted
    assert steering.advance(0) == to_all("stop")
    report(steering, ["other"], "waiting", 5)
    assert steering.is_halted
    assert steering.advance(1) == to_all("stop")


def test_a_stop_without_that_checkpoint_takes_another_generation(steering):
    steering.halting = True
    report(steering, WORKERS, "waiting", 5, saved_step=4)
    assert not steering.is_halted
    with pytest.raises(Regroup):
        steering.advance(0)


def test_after_the_loop_only_the_end_of_the_main_script_counts(steering, membership):
    report(steering, WORKERS, "after the loop", 8, saved_step=8)
    send_heartbeat(membership, "newcomer")
    report(steering, ["other"], "ended", 8)
    steering.advance(0)
    assert steering.summary is None and not steering.is_halted
    report(steering, ["main"], "ended", 8, summary={"steps": 8})
    assert steering.summary == {"steps": 8}


def test_one_worker_that_has_lost_the_group_ends_the_generation(steering):
    report(steering, ["other"], "broken", 5)
    with pytest.raises(GroupBroken, match="other has lost its group"):
        steering.advance(0)


def test_a_failed_audit_comes_before_the_break_that_it_causes(steering):
    report(steering, ["other"], "broken", 5)
    report(steering, ["main"], "disagreed", 5, wrong=(("other",), 16))
    with pytest.raises(ComputedWrongly, match="other computed batch 16 wrongly"):
        steering.advance(0)
