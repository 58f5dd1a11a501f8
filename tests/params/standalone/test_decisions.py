"""The state machines, with no I/O."""

import numpy as np
import pytest

from paceline.base.errors import MessageError
from paceline.transport import call_deduplication as ledger
from paceline.transport.rpc_server import PartialPayload
from paceline_params.standalone.barrier import Barrier
from paceline_params.standalone.changed_keys import Followers


def test_a_ledger_never_takes_a_call_twice_even_after_letting_its_work_go():
    calls = ledger.CallLog()
    calls.enter("a", 1, "first", now=0)
    calls.enter("a", 3, "third", now=1)
    assert [calls.is_new("a", serial) for serial in (2, 3, 4)] == [False, False, True]
    assert (calls.find("a", 1, now=2), calls.find("a", 3, now=2)) == (None, "third")
    calls.enter("b", 1, "other", now=3 + ledger.KEEP_SECONDS)
    assert (calls.is_new("a", 3), calls.find("a", 3, now=1e9)) == (False, None)


def test_an_upload_takes_repeats_and_refuses_gaps():
    upload = PartialPayload(6)
    for _ in range(2):
        upload.write(0, b"ab")
    for wrong in (lambda: upload.finish(b"ef"), lambda: upload.write(2, b"cdefg")):
        with pytest.raises(MessageError, match="is missing, or reaches past"):
            wrong()
    upload.write(2, b"cd")
    assert upload.finish(b"ef") == b"abcdef"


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


def test_a_followers_backlog_is_bounded():
    followers, keys = Followers(), np.arange(200_000, dtype=np.uint64)
    assert followers.take("a") is None
    for _ in range(100):
        followers.note(keys[:5000], rows=10_000)
    assert np.array_equal(followers.take("a"), keys[:5000])
    followers.note(keys, rows=10_000)
    assert followers.take("a") is None
