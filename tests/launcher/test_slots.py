import math
import signal

from paceline_launcher.restart_policy import MOST_CRASHES, Slots


def test_restarts_back_off_until_training_moves_on():
    slots = Slots({"trainer": 1})
    (slot,) = slots.due(0)
    pauses = []
    for _ in range(8):
        slot.note_exit(-signal.SIGKILL, now=100)
        pauses.append(slot.not_before - 100)
    assert pauses == [0, 0.25, 0.5, 1, 2, 4, 4, 4]
    assert (slots.due(103), slots.due(104), slot.is_hopeless) == ([], [slot], False)
    assert (slots.next_due(103), slots.next_due(104)) == (104, math.inf)
    for step, is_progress in ((5, True), (4, False), (5, False), (6, True)):
        slots.note_step(step)
        slot.note_exit(-signal.SIGKILL, now=200)
        assert slots.due(200) == ([slot] if is_progress else [])


def test_a_slot_that_keeps_crashing_is_hopeless():
    (slot,) = Slots({"params": 1}).due(0)
    for _ in range(MOST_CRASHES):
        assert not slot.is_hopeless
        slot.note_exit(1, now=0)
    assert slot.is_hopeless


def test_a_retired_slot_is_not_revived_by_scaling_up_again():
    slots = Slots({"trainer": 2})
    first, second = slots.due(0)
    slots.scale({"trainer": 1})
    slots.scale({"trainer": 2})
    assert (slots.is_wanted(first), slots.is_wanted(second)) == (True, False)


def test_one_trainer_that_keeps_crashing_does_not_end_the_job_while_another_works():
    slots = Slots({"trainer": 2})
    broken, sound = slots.due(0)
    for _ in range(MOST_CRASHES):
        broken.note_exit(1, now=0)
    assert not slots.ends_job(broken)
    sound.note_exit(1, now=0)
    assert slots.ends_job(broken)
