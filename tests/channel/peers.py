"""The other end of a channel, as a process of its own: `python -m tests.channel.peers ROLE ARGUMENTS…`."""

import os
import subprocess
import sys
import traceback

import torch

from paceline.channel import incoming_connection, outgoing_connection
from paceline.channel.peers import PeerLost
from paceline.channel.receiver import Receiver
from paceline.channel.sender import Sender
from paceline.wire.codec import message_types

SIZES = (0, 1, 300, 20_000, 5, 700_000)


def numbered(sender, number):
    """Small and large by turns, and of values that no other message has."""
    return torch.full((SIZES[number % len(SIZES)],), sender * 1000 + number, dtype=torch.int32)


def crowd(address, senders, messages):
    """Forks, since 64 processes that each import torch would take minutes."""
    torch.set_num_threads(1)
    message_types()
    children = []
    for id in range(int(senders)):
        if child := os.fork():
            children.append(child)
            continue
        try:
            with Sender(id, carrier="tcp" if id % 2 else "auto") as sender:
                sender.connect(address, "hub")
                for number in range(int(messages)):
                    sender.send("hub", numbered(id, number), meta=number)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    sys.exit(sum(bool(os.waitpid(child, 0)[1]) for child in children))


def flood(address, carrier):
    """Sends until it is killed."""
    sender = Sender("doomed", carrier=carrier)
    sender.connect(address, 0)
    for number in range(10**6):
        sender.send(0, torch.full((4 << 20,), number), meta=number)


def sink():
    """Listens, and never receives."""
    with Receiver(max_messages=1) as receiver:
        print(receiver.address, flush=True)
        sys.stdin.read()


def cut_off():
    """In a network namespace of its own: listens on every address, and then loses its network."""
    outgoing_connection.STALL_SECONDS, incoming_connection._MOST_RETRIES = 1, 2
    with Receiver("tcp://0.0.0.0:7100", secret="s") as receiver:
        sender = Sender("near", secret="s")
        sender.connect("tcp://127.0.0.1:7100", "far")
        subprocess.run(["ip", "link", "set", "lo", "down"], check=True)
        sender.send("far")
        for call in (sender.close, receiver.receive):
            try:
                call()
            except PeerLost as loss:
                print(loss.peer)


if __name__ == "__main__":
    {"crowd": crowd, "cut_off": cut_off, "flood": flood, "sink": sink}[sys.argv[1]](*sys.argv[2:])
