"""Whatever happens to messages and members, a job ends with the undisturbed job's weights and metrics."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from paceline_coordinator.protocol.shard_assignment import with_spares
from tests.protocol.network import Faults
from tests.protocol.simulation import Simulation

WEATHER = {
    "messages": (Faults(drop=0.2, repeat=0.3, delay=0.4), ["dropped", "repeated", "declined"]),
    "trainers": (Faults(drop=0.05, repeat=0.1, delay=0.2, trainer_death=0.01), ["declined"]),
    "coordinators": (Faults(drop=0.1, repeat=0.2, delay=0.2, takeover=0.015), ["missed applies", "declined"]),
    "everything": (
        Faults(drop=0.1, repeat=0.2, delay=0.2, trainer_death=0.005, takeover=0.008, shard_death=0.002),
        ["missed applies", "rollbacks"],
    ),
}


@pytest.fixture(scope="module")
def calm():
    simulation = Simulation(0, Faults(), trainers=1, shards=1)
    weights = simulation.run()
    assert [line["step"] for line in simulation.lines] == list(range(1, 9))
    assert any(weights)
    return weights, simulation.lines


@pytest.mark.parametrize("weather", WEATHER)
def test_the_result_is_the_undisturbed_one(calm, weather):
    faults, expected = WEATHER[weather]
    seen = Counter()
    for seed in range(40):
        simulation = Simulation(seed, faults, trainers=1 + seed % 4, shards=1 + seed % 3)
        assert (simulation.run(), simulation.lines) == calm, f"seed {seed}"
        assert max(simulation.checkpoints) == 8
        seen.update(simulation.seen)
    assert all(seen[event] for event in expected), seen


@pytest.mark.parametrize("mode", ["async", "geo", "allreduce"])
@pytest.mark.parametrize("weather", WEATHER)
def test_each_batch_counts_once_in_every_mode(weather, mode):
    discarded = 0
    for seed in range(12):
        simulation = Simulation(
            seed, WEATHER[weather][0], trainers=1 + seed % 4, shards=1 + seed % 3, mode=mode
        )
        counts = -np.frombuffer(simulation.run(), np.float32).reshape(-1, 100) * 3
        assert np.allclose(counts, np.arange(100) < 24), f"seed {seed}"
        assert [line["step"] for line in simulation.lines] == list(range(1, 9))
        assert sum(line["loss"] for line in simulation.lines) == pytest.approx(sum(range(24)) / 3)
        assert all(line.get("staleness", 0) <= 3 for line in simulation.lines)
        discarded += sum(line.get("discarded", 0) for line in simulation.lines)
    assert bool(discarded) == (mode == "async")


def test_a_group_goes_back_only_when_its_last_holder_has_died():
    faults, seen = Faults(drop=0.1, repeat=0.2, delay=0.2, trainer_death=0.01, takeover=0.01), Counter()
    for seed in range(40):
        simulation = Simulation(seed, faults, trainers=2 + seed % 3, shards=0, mode="allreduce")
        counts = -np.frombuffer(simulation.run(), np.float32).reshape(-1, 100) * 3
        assert np.allclose(counts, np.arange(100) < 24), f"seed {seed}"
        assert [line["step"] for line in simulation.lines] == list(range(1, 9))
        assert not simulation.seen["needless rollbacks"], f"seed {seed}"
        seen += simulation.seen
    assert seen["copies"] and seen["missed applies"], seen


def outcome(simulation):
    return simulation.run(), [(line["step"], line["loss"]) for line in simulation.lines]


@pytest.fixture(scope="module")
def calm_group():
    weights, losses = outcome(Simulation(0, Faults(), trainers=1, shards=0, mode="allreduce"))
    assert np.allclose(-np.frombuffer(weights, np.float32).reshape(-1, 100) * 3, np.arange(100) < 24)
    return weights, losses


def run_fsdp(calm_group, faults, sizes):
    seen = Counter()
    for seed, trainers in enumerate(sizes):
        simulation = Simulation(seed, faults, trainers, shards=1, mode="allreduce", parallel="fsdp")
        assert outcome(simulation) == calm_group, f"seed {seed}"
        seen += simulation.seen
    return seen


@pytest.mark.parametrize(
    ("weather", "expected"),
    [
        ("messages", ["dropped", "repeated"]),
        ("trainers", ["dead holders", "steps made again"]),
        ("coordinators", ["takeovers", "steps made again"]),
        ("everything", ["dead holders", "takeovers", "steps made again"]),
    ],
    ids=WEATHER,
)
def test_fsdp_goes_back_to_a_checkpoint_and_ends_undisturbed(calm_group, weather, expected):
    seen = run_fsdp(calm_group, WEATHER[weather][0], [1, 2, 3, 4, 2, 3])
    assert all(seen[event] for event in expected), seen
    assert bool(seen["rollbacks"]) == (weather != "messages"), seen
    assert not seen["first values built again"], seen


def test_fsdp_takes_in_a_newcomer_through_a_checkpoint_and_loses_no_step(calm_group):
    seen = run_fsdp(calm_group, Faults(drop=0.1, repeat=0.2, delay=0.2, newcomer=0.01), [1, 2] * 3)
    assert seen["sliced anew"] and not seen["steps made again"], seen


@pytest.mark.parametrize("mode", ["sync", "async", "geo"])
def test_with_copies_a_shards_death_costs_no_step(calm, mode):
    faults = Faults(drop=0.1, repeat=0.2, delay=0.2, trainer_death=0.003, takeover=0.005, shard_death=0.03)
    seen = Counter()
    for seed in range(20):
        simulation = Simulation(seed, faults, trainers=1 + seed % 3, shards=1 + seed % 2, mode=mode, copies=2)
        weights = simulation.run()
        if mode == "sync":
            assert (weights, simulation.lines) == calm, f"seed {seed}"
        else:
            assert np.allclose(
                -np.frombuffer(weights, np.float32).reshape(-1, 100) * 3, np.arange(100) < 24
            ), seed
        seen.update(simulation.seen)
    assert (seen["backlogs repeated"] or mode == "geo") and not seen["rollbacks"], seen


def test_copies_of_a_shard_lie_on_different_hosts():
    spares = [SimpleNamespace(shard=name) for name in ("a1", "a2", "b1", "b2", "b3", "c1")]
    holders = with_spares([[], [], []], spares, 2, {each.shard: each.shard[0] for each in spares})
    assert [len({each.shard[0] for each in own}) for own in holders] == [2, 2, 2]
