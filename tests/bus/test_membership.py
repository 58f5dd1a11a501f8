from paceline.bus.membership import Membership
from paceline.wire.messages.members import Heartbeat, Left


def beat(member, **fields):
    return Heartbeat(**{"member": member, "service": "trainer", "host": "", "pid": 0, "ready": True} | fields)


def test_a_silent_member_is_passed_over_until_it_is_heard_again():
    membership = Membership()
    membership.observe(beat("frozen"), 0)
    for tick in range(8):
        membership.observe(beat("steady"), tick / 4)
    assert membership.working("trainer") == ["steady"]
    membership.observe(beat("frozen"), 2)
    assert membership.working("trainer") == ["frozen", "steady"]


def test_a_gap_in_the_stream_makes_nobody_silent():
    membership = Membership()
    membership.observe(beat("a"), 0)
    membership.observe(beat("b"), 1000)
    assert membership.working("trainer") == ["a", "b"]


def test_only_ready_members_that_stay_take_work():
    membership = Membership()
    for message in (beat("a", ready=False), beat("b", leaving=True), beat("c"), Left(member="c"), beat("c")):
        membership.observe(message, 0)
    assert (membership.working("trainer"), len(membership.live()), membership.departure("c")) == (
        [],
        2,
        Left(member="c"),
    )
