"""Who is asked in an audit, and who is found wrong."""

import math
import random

import pytest

from paceline import JobError
from paceline.checkpoint.store import CheckpointId, thinned
from paceline.collective.audit import Audit, ComputedWrongly, SpikeDetector, Vote, choose_batches


def play(trainers, answer, must_vote=()):
    """Batch 0 was computed by "a"."""
    audit = Audit({0: Vote("a", answer("a", False))}, must_vote)
    while requests := audit.next_round(trainers):
        for trainer, request in requests.items():
            audit.votes[0].append(Vote(trainer, answer(trainer, request.with_known_batch)))
    return [vote.trainer for vote in audit.votes[0]]


def test_another_trainer_repeats_a_batch_and_at_the_end_every_one_does():
    assert play("abc", lambda *_: "right") == ["a", "b"]
    assert play("a", lambda *_: "right") == ["a", "a"]
    assert play("abcd", lambda *_: "right", must_vote="ad") == ["a", "b", "d"]


@pytest.mark.parametrize("trainers", ["ab", "abc"])
@pytest.mark.parametrize("wrong", "ab")
def test_a_third_computation_or_the_known_batch_names_the_wrong_one(trainers, wrong):
    with pytest.raises(ComputedWrongly) as found:
        play(
            trainers,
            lambda trainer, with_known_batch: f"wrong {with_known_batch}" if trainer == wrong else "right",
        )
    assert found.value.trainers == (wrong,)


@pytest.mark.parametrize("trainers", ["a", "ab", "abc"])
def test_work_that_never_repeats_blames_nobody(trainers):
    answers = iter(range(99))
    with pytest.raises(JobError, match="Likely causes"):
        play(trainers, lambda *_: next(answers))


@pytest.mark.parametrize("trainers", [1, 3, 4])
@pytest.mark.parametrize("share", [0.01, 0.3, 1])
def test_the_share_of_batches_is_audited(trainers, share):
    steps = ({12 * step + each: each % trainers for each in range(12)} for step in range(1000))
    audited = sum(len(choose_batches(authors, share, at_least_one=False)) for authors in steps)
    assert audited == pytest.approx(12000 * share, abs=trainers)


def test_only_a_spike_is_one():
    detector, rng = SpikeDetector(), random.Random(0)
    assert not any(detector.is_spike(2 + 5 / step + rng.gauss(0, 0.1)) for step in range(1, 3000))
    assert [detector.is_spike(each) for each in (math.nan, 4.0, 2.0)] == [True, True, False]


def test_old_checkpoints_are_spread_over_the_run():
    kept = []
    for step in range(1, 2000):
        kept = thinned([CheckpointId(step, 1), *kept], 8)
        steps = [*(each.step for each in kept), 0]
        assert len(kept) == min(step, 8) and steps[:3] == list(range(step, -1, -1))[:3]
        assert max(map(int.__sub__, steps, steps[1:])) <= max(0.4 * step, 1)
