import math
import signal

from paceline.launch.supervision.restart_policy import MOST_CRASHES, MOST_EXITS, RestartPolicy


def test_restarts_back_off_until_training_moves_on():
    policy = RestartPolicy({"trainer": 1})
    (slot,) = policy.take_due(0)
    pauses = []
    for _ in range(8):
        assert policy.note_exit(slot, -signal.SIGKILL, now=100) == "restart"
        pauses.append(slot.not_before - 100)
    assert (pauses, policy.restarts) == ([0, 0.25, 0.5, 1, 2, 4, 4, 4], 8)
    assert (policy.next_deadline(103), policy.next_deadline(104)) == (104, math.inf)
    assert (policy.take_due(103), policy.take_due(104), policy.take_due(105)) == ([], [slot], [])
    for step, is_progress in ((5, True), (4, False), (5, False), (6, True)):
        policy.note_step(step)
        policy.note_exit(slot, -signal.SIGKILL, now=200)
        assert policy.take_due(200) == ([slot] if is_progress else [])


def test_a_slot_that_keeps_ending_is_given_up():
    for status, most in ((1, MOST_CRASHES), (-signal.SIGKILL, MOST_EXITS)):
        policy = RestartPolicy({"params": 1})
        (slot,) = policy.take_due(0)
        decisions = [policy.note_exit(slot, status, now=0) for _ in range(most)]
        assert (decisions, policy.take_due(1e9)) == (["restart"] * (most - 1) + ["give up"], [])


def test_a_reported_error_is_given_up_at_once():
    policy = RestartPolicy({"trainer": 2})
    assert policy.note_exit(policy.take_due(0)[0], 2, now=0, has_error=True) == "give up"


def test_a_retired_slot_is_not_revived_by_scaling_up_again():
    policy = RestartPolicy({"trainer": 2})
    first, second = policy.take_due(0)
    policy.scale({"trainer": 1})
    policy.scale({"trainer": 2})
    assert (policy.is_wanted(first), policy.is_wanted(second)) == (True, False)
    assert (policy.note_exit(second, 0, now=0), policy.restarts) == ("ignore", 0)


def test_one_trainer_that_keeps_crashing_is_not_given_up_while_another_works():
    policy = RestartPolicy({"trainer": 2})
    broken, sound = policy.take_due(0)
    assert {policy.note_exit(broken, 1, now=0) for _ in range(2000)} == {"restart"}
    policy.note_exit(sound, 1, now=0)
    assert policy.note_exit(broken, 1, now=0) == "give up"


def test_a_job_that_is_stopping_starts_only_what_the_stop_needs():
    policy = RestartPolicy({"coordinator": 1, "trainer": 1})
    coordinator, trainer = policy.take_due(0)
    policy.stop(["coordinator"])
    assert {policy.note_exit(slot, 1, now=0) for slot in (coordinator, trainer)} == {"ignore"}
    assert policy.take_due(0) == [coordinator]


def test_a_process_is_killed_only_if_it_stays_frozen():
    policy = RestartPolicy({"loader": 1}, frozen_seconds=60)
    (slot,) = policy.take_due(0)
    for is_frozen, now in ((True, 0), (False, 50), (True, 55), (True, 114)):
        assert not policy.note_frozen(slot, is_frozen, now)
    assert (policy.next_deadline(114), policy.note_frozen(slot, True, 115)) == (115, True)
