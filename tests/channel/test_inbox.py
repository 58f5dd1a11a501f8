import pytest

from paceline.channel.inbox import Inbox, QueuedMessage
from paceline.channel.peers import PeerLost


def inbox_of(*senders, max_messages=10):
    inbox = Inbox(max_messages, 100)
    for sender in senders:
        inbox.join(sender, "tcp")
    return inbox


def deliver(inbox, sender, size):
    assert inbox.reserve(sender, size)
    inbox.put(QueuedMessage(sender, (), [], size))


def test_messages_under_way_count_against_the_bound():
    inbox = inbox_of("a", "b", "c", max_messages=2)
    assert [inbox.reserve(sender, 0) for sender in "abc"] == [True, True, False]


def test_small_messages_cannot_starve_a_large_one():
    inbox = inbox_of("small", "large")
    deliver(inbox, "small", 1)
    assert not inbox.reserve("large", 100)
    assert not inbox.reserve("small", 1)
    assert inbox.next_to_reserve() is None
    inbox.take()
    assert inbox.next_to_reserve() == "large"


def test_a_lost_sender_frees_its_room_and_its_place():
    inbox = inbox_of(2, 1, 0)
    assert [inbox.reserve(sender, 60) for sender in (2, 1, 0)] == [True, False, False]
    inbox.leave(1)
    inbox.leave(2)
    assert inbox.next_to_reserve() == 0


def test_a_loss_comes_once_and_after_that_senders_messages():
    inbox = inbox_of("a")
    deliver(inbox, "a", 7)
    inbox.leave("a", PeerLost.of("a", "it died"))
    assert inbox.take().meta == 7
    with pytest.raises(PeerLost, match="it died"):
        inbox.take()
    assert inbox.take() is None


def test_the_stream_ends_only_when_all_have_come_and_gone():
    inbox = inbox_of("early")
    inbox.leave("early")
    assert not inbox.has_ended
    inbox.expected = 2
    assert not inbox.has_ended
    inbox.join("late", "tcp")
    deliver(inbox, "late", 1)
    inbox.leave("late")
    assert not inbox.has_ended
    inbox.take()
    assert inbox.has_ended
