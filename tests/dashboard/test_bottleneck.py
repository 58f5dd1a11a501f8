"""Each usage is ten steps of a second."""

from collections import Counter

import pytest

from paceline.config.job import Job
from paceline.dashboard.bottleneck import find_bottleneck
from paceline.dashboard.time_usage import MemberTime, TimeUsage
from paceline.wire.messages.members import Usage


def judge(members, transport="auto", **train):
    by_member = {
        member: MemberTime(member.partition("-")[0], 10.0, Counter(dict.fromkeys(spent, 10)), spent)
        for member, spent in members.items()
    }
    job = {"out": "run", "data": {"path": "a.txt"}, "model": {"recipe": "lm"}, "transport": transport}
    return find_bottleneck(
        TimeUsage(10.0, 10, 40, by_member), Job.parse(job | {"train": {"steps": 9, **train}})
    )


STARVED = {"trainer-0": {"compute": 2}, "coordinator-0": {"data": 7.5}}
THREE = {f"trainer-{number}": {"compute": 4} for number in range(3)}


@pytest.mark.parametrize(
    ("members", "settings", "cause", "words"),
    [
        (
            STARVED | {"tokenizer-0": {"encode": 10}, "loader-0": {"read": 6}},
            {},
            "tokenizer",
            "replicas.tokenizer",
        ),
        (STARVED | {"tokenizer-0": {"encode": 1}, "loader-0": {"read": 9}}, {}, "loader", "replicas.loader"),
        ({"trainer-0": {"fetch": 8, "compute": 1}}, {}, "data", "Redis"),
        ({"trainer-0": {"compute": 9}}, {}, "trainer", "raise replicas.trainer, up to 4"),
        (THREE, {"mode": "allreduce"}, "waiting", "only 1 of 3 trainers. 4 trainers would fill it"),
        ({"trainer-0": {"compute": 9}}, {"batches_per_step": 1}, "trainer", "a faster device"),
        (
            {"trainer-0": {"compute": 9}},
            {"mode": "async", "batches_per_step": 1},
            "trainer",
            "replicas.trainer",
        ),
        (
            {"trainer-0": {"compute": 10}, "trainer-1": {"compute": 2}},
            {},
            "straggler",
            "trainer-0, 5.0 times",
        ),
        ({"trainer-0": {"compute": 4, "pull": 3, "push": 3}}, {}, "link", 'train.mode = "geo"'),
        ({"trainer-0": {"compute": 4, "pull": 6}}, {"transport": "bus"}, "link", 'transport = "auto"'),
        ({"trainer-0": {"compute": 4, "push": 6}}, {"mode": "geo"}, "link", "train.local_steps"),
        ({"trainer-0": {"compute": 3, "rows": 6}}, {}, "link", "data.batch_size"),
        (
            {"trainer-0": {"compute": 3, "reduce": 6.5}, "trainer-1": {"compute": 3, "reduce": 6.5}},
            {"mode": "allreduce"},
            "link",
            "65% push",
        ),
        (
            {"trainer-0": {"compute": 9, "reduce": 0.5}, "trainer-1": {"compute": 3, "reduce": 6.5}},
            {"mode": "allreduce"},
            "straggler",
            "trainer-0, 3.0 times",
        ),
        ({"trainer-0": {"compute": 3}, "params-0": {"apply": 6}}, {}, "optimizer", "replicas.params"),
        (
            {"trainer-0": {"compute": 3, "apply": 6}},
            {"mode": "allreduce"},
            "optimizer",
            "raise data.batch_size",
        ),
        ({"trainer-0": {"compute": 3, "validate": 6}}, {}, "validation", "train.validate_every"),
        (THREE, {}, "waiting", "a divisor of train.batches_per_step"),
        (THREE, {"mode": "async"}, "waiting", "train.max_staleness"),
        (THREE, {"batches_per_step": 3}, "waiting", "data.batch_size"),
        (
            {"trainer-0": {"compute": 9}, "trainer-1": {}, "trainer-2": {}},
            {"batches_per_step": 1},
            "trainer",
            "90%",
        ),
    ],
)
def test_the_cause_and_the_setting(members, settings, cause, words):
    found = judge(members, **settings)
    assert found.cause == cause
    assert words in found.sentence
    assert sum(found.shares.values()) == pytest.approx(1)


def test_the_sentence():
    assert judge(STARVED | {"tokenizer-0": {"encode": 10}}).sentence == (
        "The tokenizer is the bottleneck: a step takes 1.0 s "
        "(75% waiting for data, 20% compute, 5% waiting for others); raise replicas.tokenizer."
    )


def test_what_waits_within_a_batch_is_not_compute():
    usage = Usage(seconds=10, totals={"compute": (10, 9.0), "rows": (20, 2.0), "reduce": (10, 4.0)}, memory=1)
    assert MemberTime.of("trainer", usage).spent == {"compute": 3, "rows": 2, "reduce": 4}


def test_nothing_is_said_before_a_trainer_has_worked():
    assert judge({"trainer-0": {}, "loader-0": {"read": 1}}) is None
