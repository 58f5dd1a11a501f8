import sys
from collections import defaultdict

import torch

from paceline.channel.receiver import Receiver
from tests.channel.peers import numbered

SENDERS, MESSAGES = 64, 25


def test_64_processes_send_through_a_small_queue_and_each_keeps_its_order(start_peer):
    numbers = defaultdict(list)
    with Receiver(max_messages=8) as receiver:
        crowd = start_peer("crowd", receiver.address, SENDERS, MESSAGES)
        receiver.wait(SENDERS, timeout=200)
        for sender, (tensor,), number in receiver:
            assert torch.equal(tensor, numbered(sender, number))
            assert receiver.queued <= 8
            numbers[sender].append(number)
    assert crowd.wait() == 0
    assert numbers == {sender: list(range(MESSAGES)) for sender in range(SENDERS)}
    local = "shared memory" if sys.platform == "linux" else "tcp"
    assert receiver.carriers == {sender: "tcp" if sender % 2 else local for sender in range(SENDERS)}
