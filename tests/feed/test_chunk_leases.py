from paceline.data.feed.chunk_leases import PATIENCE_SECONDS, ChunkLeases
from paceline.data.order.plan import ChunkTask


def leases_with_a_task_per_lane(lanes):
    leases = ChunkLeases(lanes)
    for lane in range(lanes):
        leases.add(ChunkTask(lane, 0, lane, {}))
    return leases


def asked(leases, now, loaders, tokenizers=("t",)):
    return {task.number: loader for loader, task in leases.due(now, list(loaders), tokenizers)}


def test_lanes_are_shared_out_and_move_only_as_needed():
    leases = leases_with_a_task_per_lane(4)
    assert asked(leases, 0, "") == {}
    assert asked(leases, 0, "ab") == {0: "a", 1: "b", 2: "a", 3: "b"}
    assert asked(leases, 0.1, "b") == {0: "b", 2: "b"}
    assert asked(leases, 0.2, "bc") == {}
    assert asked(leases, 100, "bc") == {0: "c", 1: "c", 2: "b", 3: "b"}


def test_an_unanswered_task_is_asked_again_with_growing_patience():
    leases = leases_with_a_task_per_lane(2)
    leases.answered(0, read=True, encoded=True)
    leases.answered(1, encoded=True)
    times = [tick * PATIENCE_SECONDS for tick in range(9)]
    assert [now / PATIENCE_SECONDS for now in times if asked(leases, now, "a") == {1: "a"}] == [0, 1, 3, 7]


def test_a_queued_chunk_outlives_its_loader_but_perhaps_not_a_tokenizer():
    leases = leases_with_a_task_per_lane(1)
    asked(leases, 0, "a", "tu")
    leases.answered(0, read=True)
    assert asked(leases, 0.1, "b", "tu") == {}
    assert asked(leases, 0.2, "b", "t") == {0: "b"}


def test_nothing_is_repeated_while_there_is_no_tokenizer():
    leases = leases_with_a_task_per_lane(1)
    assert asked(leases, 0, "a", ()) == {0: "a"}
    assert asked(leases, 1000, "a", ()) == {}
