import logging
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from paceline import InputError
from paceline.channel import receiver as receiver_module
from paceline.channel import receiver_thread
from paceline.channel.frames import LENGTHS
from paceline.channel.peers import parse_address
from paceline.channel.receiver import Receiver
from paceline.channel.sender import Sender


@pytest.fixture
def vacant():
    """The address of a port that is this test's own, and on which nobody listens yet."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"tcp://127.0.0.1:{holder.getsockname()[1]}", holder


def test_a_sender_tries_until_the_receiver_is_up(vacant, until, caplog):
    address, holder = vacant
    caplog.set_level(logging.INFO)
    sender = Sender("s")
    with ThreadPoolExecutor(1) as thread:
        connecting = thread.submit(sender.connect, address, "late")
        until(lambda: f"waiting for receiver 'late' at {address}" in caplog.text)
        holder.close()
        with Receiver(address) as receiver, sender:
            connecting.result()
            sender.send("late", meta="hello")
            assert receiver.receive().meta == "hello"


def test_a_receiver_that_never_comes_is_named(vacant):
    with pytest.raises(TimeoutError, match=f"receiver 3 at {vacant[0]} within 0.1 s"):
        Sender().connect(vacant[0], 3, timeout=0.1)


def test_waiting_for_senders_blocking_or_not():
    with Receiver() as receiver, Sender("a") as a, Sender("b") as b, ThreadPoolExecutor(1) as thread:
        a.connect(receiver.address, 0)
        assert not receiver.wait(2, blocking=False)
        with pytest.raises(TimeoutError, match=r"1 of 2 senders connected .*\['a'\]"):
            receiver.wait(2, timeout=0.01)
        waiting = thread.submit(receiver.wait, 2)
        b.connect(receiver.address, 0)
        assert waiting.result()
        assert receiver.wait(2, blocking=False)


def test_the_stream_outlasts_a_sender_that_closes_before_the_next_comes():
    with Receiver() as receiver, ThreadPoolExecutor(1) as thread:
        receiver.wait(2, blocking=False)
        received = thread.submit(list, receiver)
        for id in (1, 2):
            with Sender(id) as sender:
                sender.connect(receiver.address, 0)
                sender.send(0)
        assert [each.sender for each in received.result()] == [1, 2]
        with pytest.raises(EOFError, match="every sender has closed"):
            receiver.receive()


def test_a_receiver_without_senders_does_not_wait_for_ever(monkeypatch):
    monkeypatch.setattr(receiver_module, "CONNECT_SECONDS", 0.01)
    with Receiver() as receiver:
        with pytest.raises(TimeoutError, match="no sender has been connected"):
            receiver.receive()
        with pytest.raises(TimeoutError, match="no message came"):
            receiver.receive(timeout=0)


def test_ids_are_unique_on_both_ends(pair, monkeypatch):
    monkeypatch.setattr("paceline.channel.connecting._SHORTEST_ATTEMPT", 60)
    sender, receiver = pair()
    with pytest.raises(InputError, match="receiver 'r' is already connected"):
        sender.connect(receiver.address, "r")
    with Sender("s") as twin:
        with pytest.raises(TimeoutError, match="already has a sender 's'"):
            twin.connect(receiver.address, "r", timeout=0)
        sender.close()
        twin.connect(receiver.address, "r")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can shut a listening socket down")
def test_closing_frees_the_port_although_a_forked_child_holds_it():
    receiver = Receiver()
    with receiver._thread._socket.dup():
        receiver.close()
        Receiver(receiver.address).close()


def test_both_ends_prove_the_secret(monkeypatch):
    with Receiver(secret="right") as receiver:
        for secret in (None, "wrong"):
            with pytest.raises(InputError, match="has another secret"):
                Sender(secret=secret).connect(receiver.address, 0)
        monkeypatch.setenv("PACELINE_SECRET", "right")
        with Sender("proven") as sender:
            sender.connect(receiver.address, 0)
        assert list(receiver.carriers) == ["proven"]


def test_it_is_closed_by_default():
    with Receiver() as receiver:
        assert receiver.address.startswith("tcp://127.0.0.1:")
    with pytest.raises(InputError, match="beyond loopback, needs a secret"):
        Receiver("tcp://0.0.0.0:0")


@pytest.mark.parametrize("first_bytes", [b"GET / HTTP/1", LENGTHS.pack(1025, 0)])
def test_a_stranger_is_refused_and_disturbs_nobody(pair, first_bytes, caplog, until):
    sender, receiver = pair()
    with socket.create_connection(parse_address(receiver.address)) as stranger:
        stranger.sendall(first_bytes)
        until(lambda: "over the limit of 1,024" in caplog.text)
    sender.send("r", meta="unharmed")
    assert receiver.receive().meta == "unharmed"
    assert list(receiver.carriers) == ["s"]


def test_without_common_memory_auto_says_tcp_and_insisting_fails(pair, monkeypatch):
    monkeypatch.setattr(receiver_thread, "attach", lambda ref: None)
    sender, receiver = pair("auto")
    assert (sender.carriers, receiver.carriers) == ({"r": "tcp"}, {"s": "tcp"})
    sender.send("r", torch.ones(1 << 20))
    assert receiver.receive().tensors[0].all()
    with pytest.raises(InputError, match="no memory in common"):
        pair("shared memory")


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda address: Receiver(address), "cannot listen on"),
        (lambda address: Receiver(address.removeprefix("tcp://")), "write tcp://HOST:PORT"),
        (lambda address: Receiver(max_messages=0), "`max_messages` must be"),
        (lambda address: Sender(carrier="shared"), "Did you mean 'shared memory'"),
        (lambda address: Sender(1.5), "an id is an int or a string"),
        (lambda address: Sender().connect("tcp://127.0.0.1", 0), "has no port"),
    ],
)
def test_a_mistake_names_its_fix(mistake, cause):
    with Receiver() as receiver, pytest.raises(InputError, match=cause):
        mistake(receiver.address)
