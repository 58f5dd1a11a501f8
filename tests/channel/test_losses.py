"""A peer that goes, in any way, is reported; one that is only slow is waited for."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing

import pytest
import torch

from paceline import InputError
from paceline.channel import incoming_connection, outgoing_connection
from paceline.channel.connection import Connection
from paceline.channel.frames import frame_head
from paceline.channel.handshake import authenticate_to_listener
from paceline.channel.peers import RECEIVER, PeerLost, parse_address
from paceline.channel.receive_loop import ReceiveLoop
from paceline.channel.receiver import Receiver
from paceline.channel.sender import Sender
from paceline.channel.shared_ring import SLOTS
from paceline.wire.messages.channel import (
    ChannelClosed,
    ChannelOpened,
    OpenChannel,
    Parcel,
    ReceiverAlive,
)
from tests.benchmarks.peers import isolated

LARGER_THAN_ANY_BUFFER = torch.zeros(64 << 20, dtype=torch.uint8)


def test_a_killed_sender_raises_after_its_whole_messages(pair, carrier, start_peer, until):
    survivor, receiver = pair(max_messages=2)
    process = start_peer("flood", receiver.address, carrier)
    until(lambda: receiver.queued == 2)
    process.kill()
    process.wait()
    numbers = []
    with pytest.raises(PeerLost, match="lost sender 'doomed'") as loss:
        for _, (tensor,), number in receiver:
            assert (tensor == number).all()
            numbers.append(number)
    assert (loss.value.peer, numbers[:2]) == ("doomed", [0, 1])
    survivor.send("r", meta="still here")
    assert receiver.receive().meta == "still here"


def test_a_killed_receiver_raises_in_every_sender(start_peer, carrier):
    process = start_peer("sink")
    address = process.stdout.readline().strip()
    blocked, idle, unconfirmed = senders = [Sender(carrier=carrier) for _ in range(3)]
    for sender in senders:
        sender.connect(address, "doomed")
    blocked.send("doomed", LARGER_THAN_ANY_BUFFER)
    unconfirmed.send("doomed")

    async def kill_during_a_send():
        sending = asyncio.create_task(blocked.send_async("doomed", LARGER_THAN_ANY_BUFFER))
        await asyncio.sleep(0)
        process.kill()
        await sending

    with pytest.raises(PeerLost, match="lost receiver 'doomed'"):
        asyncio.run(kill_during_a_send())
    process.wait()
    with pytest.raises(PeerLost, match="lost receiver 'doomed'"):
        idle.send("doomed")
    with pytest.raises(PeerLost, match="of 1 messages, an unknown number arrived"):
        unconfirmed.close()
    blocked.close()

    with Receiver() as successor, idle:
        idle.connect(successor.address, "doomed")
        idle.send("doomed", meta="again")
        assert successor.receive().meta == "again"


def test_a_frozen_receiver_raises(start_peer, monkeypatch):
    process, sender = start_peer("sink"), Sender()
    sender.connect(process.stdout.readline().strip(), 0)
    monkeypatch.setattr(outgoing_connection, "STALL_SECONDS", 0.2)
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    with pytest.raises(PeerLost, match="silent for"):
        sender.send(0, LARGER_THAN_ANY_BUFFER)


def test_both_ends_notice_a_network_that_vanishes(pytestconfig):
    if not shutil.which("unshare") or subprocess.run(isolated(["true"]), capture_output=True).returncode:
        pytest.skip("this needs network namespaces and iproute2")
    command = isolated([sys.executable, "-m", "tests.channel.peers", "cut_off"])
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True, timeout=200)
    assert output.split() == ["far", "near"]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_failure_of_the_receivers_thread_is_no_clean_end(pair, monkeypatch):
    _, receiver = pair()
    monkeypatch.setattr(ReceiveLoop, "tick", lambda _: 1 / 0)
    with pytest.raises(PeerLost, match="thread failed with ZeroDivisionError"):
        list(receiver)


def test_a_receiver_that_closes_early_says_how_much_arrived(pair, until):
    sender, receiver = pair(max_messages=2)
    for _ in range(5):
        sender.send("r")
    until(lambda: receiver.queued == 2)
    receiver.close()
    with pytest.raises(PeerLost, match="it was closed; of 5 messages, 2 arrived"):
        sender.close()


def test_a_receiver_that_has_everything_may_close_first(pair):
    sender, receiver = pair()
    sender.send("r")
    receiver.receive()
    receiver.close()
    sender.close()
    with pytest.raises(InputError, match="this Sender is closed"):
        sender.send("r")


def test_closing_a_receiver_wakes_those_who_wait(pair):
    _, receiver = pair()
    with ThreadPoolExecutor(2) as threads:
        waiting = [threads.submit(receiver.receive), threads.submit(receiver.wait, 2)]
        receiver.close()
        assert [repr(each.exception()) for each in waiting] == ["EOFError('the Receiver is closed')"] * 2


def test_a_closed_receiver_stays_ended_whatever_it_is_told_to_expect(pair):
    _, receiver = pair()
    receiver.close()
    assert not receiver.wait(2, blocking=False)
    assert list(receiver) == []


def test_a_receiver_that_is_dropped_closes(until):
    threads = set(threading.enumerate())
    sender, receiver = Sender(), Receiver()
    sender.connect(receiver.address, 0)
    del receiver
    until(lambda: set(threading.enumerate()) <= threads)
    with pytest.raises(PeerLost, match="it was closed"), sender:
        sender.send(0, LARGER_THAN_ANY_BUFFER)


def test_connect_notices_a_loss_that_no_send_has(pair):
    sender, receiver = pair()
    receiver.close()
    with Receiver() as successor, sender:
        sender.connect(successor.address, "r")
        sender.send("r", meta="again")
        assert successor.receive().meta == "again"


def test_an_exception_in_the_sender_is_no_clean_end(pair):
    sender, receiver = pair()
    receiver.wait(1)
    with pytest.raises(KeyError), sender:
        raise KeyError
    with pytest.raises(PeerLost, match="broke off without closing"):
        list(receiver)


def test_a_send_that_times_out_partway_loses_no_earlier_message(pair, carrier):
    sender, receiver = pair(carrier, max_messages=1)
    for number in range(3):
        sender.send("r", meta=number)
    with pytest.raises(TimeoutError, match="its queue may be full"):
        sender.send("r", LARGER_THAN_ANY_BUFFER, timeout=0.05)
    with pytest.raises(PeerLost, match="timed out partway; connect again"):
        sender.send("r")
    assert [receiver.receive().meta for _ in range(3)] == [0, 1, 2]
    with pytest.raises(PeerLost):
        receiver.receive()
    sender.connect(receiver.address, "r")
    sender.send("r", meta=3)
    assert receiver.receive().meta == 3


def test_ctrl_c_as_the_first_bytes_leave_corrupts_nothing(pair, carrier, monkeypatch):
    def interrupted(connected, buffers):
        connected.send(b"".join(buffers)[:2000])
        raise KeyboardInterrupt

    sender, receiver = pair(carrier)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(socket.socket, "sendmsg", interrupted)
        sender.send("r", torch.ones(1 << 20))
    with pytest.raises(PeerLost, match="partway"):
        sender.send("r", torch.zeros(1 << 20))
    with pytest.raises(PeerLost):
        receiver.receive()


def test_a_send_that_times_out_with_nothing_written_changes_nothing(pair, carrier, monkeypatch):
    def full(*_):
        raise BlockingIOError

    sender, receiver = pair(carrier)
    with monkeypatch.context() as patch:
        patch.setattr(socket.socket, "sendmsg", full)
        for _ in range(SLOTS):
            with pytest.raises(TimeoutError):
                sender.send("r", torch.zeros(1 << 20), timeout=0)
    sender.send("r", torch.ones(1 << 20))
    assert receiver.receive().tensors[0].all()


@asynccontextmanager
async def by_hand(receiver):
    """A sender that writes whatever frames the test likes."""
    with closing(await Connection.open(parse_address(receiver.address))) as connection:
        await authenticate_to_listener(connection, RECEIVER, None)
        await connection.send(OpenChannel(sender="by hand"))
        await connection.expect(ChannelOpened)
        yield connection


async def test_a_frame_over_the_limit_is_refused_and_both_ends_learn_why():
    async with Receiver(max_bytes=100) as receiver, by_hand(receiver) as connection:
        await connection.send(Parcel(tensors=[("uint8", (2**50,))], shared=True))
        with pytest.raises(PeerLost, match="over the limit of 100"):
            await receiver.receive_async()
        while not isinstance(reply := (await connection.receive())[0], ChannelClosed):
            pass
        assert "over the limit of 100" in reply.problem


async def test_a_sender_that_stalls_in_a_message_gives_up_its_room(monkeypatch):
    monkeypatch.setattr(incoming_connection, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(incoming_connection, "STALL_SECONDS", 0.05)
    async with Receiver(max_messages=1) as receiver, by_hand(receiver) as connection:
        with connection.detach() as stalled:
            stalled.send(frame_head(Parcel(tensors=[("uint8", (2,))]), 2) + b"x")
            with pytest.raises(PeerLost, match="in the middle of a message"):
                await receiver.receive_async()
        async with by_hand(receiver) as successor:
            await successor.send(Parcel())
            assert (await receiver.receive_async()).tensors == ()


async def test_a_sender_that_is_held_back_hears_that_the_receiver_lives(monkeypatch):
    monkeypatch.setattr(incoming_connection, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(incoming_connection, "STALL_SECONDS", 0.05)
    async with Receiver(max_messages=1) as receiver, by_hand(receiver) as connection:
        for _ in range(2):
            await connection.send(Parcel())
        for _ in range(20):
            await connection.expect(ReceiverAlive)
        assert [(await receiver.receive_async()).sender for _ in range(2)] == ["by hand"] * 2
