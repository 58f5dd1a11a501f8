"""The state machines, with no I/O."""

import numpy as np
import pytest

from paceline.base.errors import MessageError
from paceline.transport import call_deduplication
from paceline.transport.payloads import Uploads
from paceline_params.changed_keys import ChangedKeys
from paceline_params.standalone.barrier import Barrier


def test_the_call_log_never_takes_a_call_twice_even_after_letting_its_work_go():
    calls = call_deduplication.CallLog()
    calls.add("a", 1, "first", now=0)
    calls.add("a", 3, "third", now=1)
    assert [calls.is_new("a", serial) for serial in (2, 3, 4)] == [False, False, True]
    assert (calls.find("a", 1, now=2), calls.find("a", 3, now=2)) == (None, "third")
    calls.add("b", 1, "other", now=3 + call_deduplication.KEEP_SECONDS)
    assert (calls.is_new("a", 3), calls.find("a", 3, now=1e9)) == (False, None)


def test_an_upload_takes_any_order_and_repeats_and_refuses_gaps():
    def upload(*pieces):
        uploads = Uploads()
        for offset, data in pieces:
            uploads.write("name", offset, data, lambda: memoryview(bytearray(6)))
        return uploads.finish("name", 6)

    assert upload((4, b"ef"), (0, b"ab"), (0, b"ab"), (2, b"cd")) == b"abcdef"
    assert upload((0, b"ab"), (1, b"bc"), (4, b"ef")) is None
    assert upload((0, b"abcd")) is None
    for outside in ((2, b"cdefg"), (-1, b"a")):
        with pytest.raises(MessageError, match="outside its payload"):
            upload(outside)


def met(clients, expected=3):
    barrier = Barrier()
    *early, last = (barrier.arrive(client, "send", expected) for client in clients)
    assert (any(early), last) == (False, dict.fromkeys(clients))
    return barrier


def test_every_survivor_hears_of_a_loss_once_and_they_go_on():
    barrier = met("abc")
    barrier.arrive("a", "send", 3)
    assert barrier.lose("c", "died").keys() == {"a", "c"}
    assert "'c' died" in barrier.arrive("b", "receive", 3)["b"]
    assert barrier.arrive("a", "send", 3) == {}
    assert barrier.arrive("b", "send", 3) == {"a": None, "b": None}


@pytest.mark.parametrize("successor", ["c", "d"])
def test_a_lost_members_place_can_be_taken(successor):
    barrier = met("abc")
    for client in "ab":
        barrier.arrive(client, "send", 3)
    barrier.lose("c", "died")
    assert [barrier.arrive(client, "send", 3) for client in (successor, "a")] == [{}, {}]
    assert barrier.arrive("b", "send", 3).keys() == {"a", "b", successor}


def test_a_new_group_is_not_troubled_by_the_last():
    barrier = met("abc")
    for client in "xyz":
        barrier.arrive(client, "send", 3)
    assert [barrier.lose(client, "died").keys() for client in "abc"] == [{"a"}, {"b"}, {"c"}]
    assert [len(barrier.arrive(client, "send", 3)) for client in "xyz"] == [0, 0, 3]
    for client in "xyz":
        barrier.arrive(client, "leave", 3)
    assert [len(barrier.arrive(client, "send", 2)) for client in "pq"] == [0, 2]


def test_leaving_before_the_others_have_come():
    barrier = Barrier()
    assert barrier.arrive("a", "leave", 3) == {"a": None}
    assert [len(barrier.arrive(client, "send", 3)) for client in "bc"] == [0, 2]


def test_a_backlog_of_changed_keys_is_bounded():
    changes, keys = ChangedKeys(), np.arange(200_000, dtype=np.uint64)
    assert changes.since("a") is None
    changes.set_mark("a")
    for _ in range(100):
        changes.record(keys[:5000], table_rows=10_000)
    assert np.array_equal(changes.since("a"), keys[:5000])
    changes.record(keys, table_rows=10_000)
    assert changes.since("a") is None


def test_only_the_last_rounds_keep_their_changed_keys():
    changes = ChangedKeys()
    for step in range(4):
        changes.set_mark(step, most_marks=3)
        changes.record(np.uint64([step, 9]))
    assert changes.since(0) is None
    assert [changes.since(step).tolist() for step in (1, 3)] == [[1, 2, 3, 9], [3, 9]]
