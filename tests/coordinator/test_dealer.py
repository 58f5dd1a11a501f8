import pytest

from paceline.base.errors import JobError
from paceline.bus.membership import Membership
from paceline.wire.messages.members import Heartbeat, Left
from paceline.wire.messages.shards import Endpoint
from paceline.wire.messages.training import Done, JobPlan, Task
from paceline_coordinator.protocol.batch_dealer import MOST_DEATHS, Dealer
from tests.protocol.simulated_job import IDENTITY, TRAIN, batch_info


class Table:
    """A dealer with a step's batches, and a clock."""

    def __init__(self, batches, *trainers):
        shards = (Endpoint(member="", address="", token=""),)
        self.dealer = Dealer(
            JobPlan(generation=1, model=IDENTITY, train=TRAIN, transport="bus", shards=shards), ""
        )
        self.membership, self.heard, self.now, self.serials = Membership(), list(trainers), 0.0, {}
        for index in range(batches):
            batch = batch_info(index).ref
            self.dealer.add(
                Task(kind="train", step=0, index=index, count=batches, number=index, batches=(batch,))
            )

    def deal(self, after=0.0):
        """The new deals, as {trainer: index}, once so many seconds have passed."""
        end = self.now + after
        while True:
            for member in self.heard:
                self.membership.observe(
                    Heartbeat(member=member, service="trainer", host="", pid=0, ready=True), self.now
                )
            if self.now >= end:
                break
            self.now = min(self.now + 0.25, end)
        deals = {
            to: deal
            for to, deal in self.dealer.deal(self.membership, self.now)
            if self.serials.get(to) != deal.serial
        }
        self.serials |= {trainer: deal.serial for trainer, deal in deals.items()}
        return {trainer: deal.task.index for trainer, deal in deals.items()}

    def finish(self, trainer):
        done = Done(trainer=trainer, generation=1, serial=self.serials[trainer])
        return self.dealer.on_message(done, self.now)


def test_dealing_stays_near_the_lowest_unfinished_batch():
    table = Table(100, "slow", "quick")
    assert table.deal() == {"slow": 0, "quick": 1}
    dealt = []
    for _ in range(3):
        table.finish("quick")
        dealt.append(table.deal())
    assert dealt == [{"quick": 2}, {"quick": 3}, {}]


def test_an_idle_trainer_repeats_a_straggler_and_the_first_answer_counts():
    table = Table(2, "slow", "quick")
    table.deal()
    table.deal(after=1)
    table.finish("quick")
    assert table.deal(after=0.5) == {}
    assert table.deal(after=0.2) == {"quick": 0}
    assert table.finish("quick").index == 0
    assert table.finish("slow") is None


def test_a_living_trainer_may_take_an_hour():
    table = Table(1, "slow")
    table.deal()
    assert table.deal(after=3600) == {}
    assert table.finish("slow").index == 0


def test_a_silent_trainers_batch_is_dealt_again_and_its_late_answer_counts():
    table = Table(1, "frozen", "spare")
    assert table.deal() == {"frozen": 0}
    table.heard.remove("frozen")
    assert table.deal(after=1) == {}
    assert table.deal(after=1) == {"spare": 0}
    assert table.finish("frozen").index == 0


@pytest.mark.parametrize("crash", ["was killed by SIGSEGV", None])
def test_crashes_count_against_a_batch_and_orderly_exits_do_not(crash):
    table = Table(1, *"abcdefgh")
    for _ in range(MOST_DEATHS):
        (trainer,) = table.deal()
        table.membership.observe(Left(member=trainer, crash=crash), table.now)
    if crash:
        with pytest.raises(JobError, match=r"batch 0 of step 1; .* SIGSEGV"):
            table.deal()
    else:
        assert table.deal() == {"f": 0}
