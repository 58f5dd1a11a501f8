"""Direct connections with PACELINE_TLS."""

import asyncio
import socket
import threading
from contextlib import closing, contextmanager, suppress

import pytest
import torch
import trustme

from paceline.base.errors import InputError
from paceline.base.tasks import first, together
from paceline.channel.connection import Connection
from paceline.channel.handshake import WrongSecret, authenticate_to_listener
from paceline.channel.peers import RECEIVER, parse_address
from paceline.channel.receiver import Receiver
from paceline.channel.sender import Sender
from paceline.channel.tls import client_context, listener_identity
from paceline.wire.messages.channel import StartTls
from tests.bus.servers import write_certificates

AUTHORITY = trustme.CA()
MARK = b"nobody on the way may read this"


@pytest.fixture
def tls(tmp_path, monkeypatch):
    monkeypatch.setenv("PACELINE_TLS", str(folder := write_certificates(tmp_path / "tls", AUTHORITY)))
    return folder


@contextmanager
def tapped(address):
    """Another address for the same receiver, and all the bytes that went to it."""
    seen = bytearray()

    def copy(source, target, record):
        with suppress(OSError):
            while data := source.recv(1000):  # No read holds a whole record.
                record += data
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def serve():
        with tap.accept()[0] as near, socket.create_connection(parse_address(address)) as far:
            (back := threading.Thread(target=copy, args=(far, near, bytearray()))).start()
            copy(near, far, seen)
            back.join()

    with socket.create_server(("127.0.0.1", 0)) as tap:
        (thread := threading.Thread(target=serve, daemon=True)).start()
        yield f"tcp://127.0.0.1:{tap.getsockname()[1]}", seen
        thread.join()


@pytest.mark.parametrize("is_on", [True, False])
def test_what_the_network_sees(tls, monkeypatch, is_on):
    if not is_on:
        monkeypatch.delenv("PACELINE_TLS")
    tensor = torch.frombuffer(bytearray(MARK * 10_000), dtype=torch.uint8)
    with Receiver() as receiver, tapped(receiver.address) as (address, seen), Sender(carrier="tcp") as sender:
        sender.connect(address, "r")
        sender.send("r", tensor)
        assert torch.equal(receiver.receive().tensors[0], tensor)
    assert len(seen) > len(tensor) and (MARK in seen) != is_on


def test_messages_of_every_size_arrive_through_a_full_queue(tls, pair, carrier):
    sizes = [2**power + offset for power in range(24) for offset in (-1, 0, 1)] + [3] * 500
    data = torch.randint(256, (max(sizes),), dtype=torch.uint8)
    sender, receiver = pair(carrier, max_messages=2)

    def send_all():
        for size in sizes:
            sender.send("r", data[:size])

    (thread := threading.Thread(target=send_all)).start()
    assert all(torch.equal(receiver.receive(timeout=60).tensors[0], data[:size]) for size in sizes)
    thread.join()


def test_a_certificate_with_no_authority_vouches_for_itself(tls, pair):
    (tls / "ca.crt").unlink()
    sender, receiver = pair()
    sender.send("r", meta=1)
    assert receiver.receive().meta == 1


def test_ends_that_differ_are_told_how(tls, tmp_path, monkeypatch):
    def refusal(receiver, secret="s"):
        with Sender(secret=secret) as sender, pytest.raises(InputError) as raised:
            sender.connect(receiver.address, "r")
        assert not receiver.carriers
        return str(raised.value)

    with Receiver(secret="s") as secure:
        assert "another secret" in refusal(secure, "wrong")
        monkeypatch.setenv("PACELINE_TLS", str(write_certificates(tmp_path / "other")))
        assert "is not trusted" in refusal(secure)
        monkeypatch.delenv("PACELINE_TLS")
        assert "set PACELINE_TLS here too" in refusal(secure)
    with Receiver(secret="s") as plain:
        monkeypatch.setenv("PACELINE_TLS", str(tls))
        assert "does not use TLS" in refusal(plain)
    (tls / "tls.key").unlink()
    with pytest.raises(InputError, match=r"must hold tls\.crt and its tls\.key"):
        Receiver()


async def test_a_proxy_with_another_trusted_certificate_cannot_pass_the_proof_on(tls, tmp_path, monkeypatch):
    async def copy(source, target):
        with suppress(OSError):
            while True:
                await target.send((await source.receive())[0])

    async def proxy():
        with (
            closing(Connection((await asyncio.get_running_loop().sock_accept(listening))[0])) as near,
            closing(await Connection.open(parse_address(receiver.address))) as far,
        ):
            await near.send(await far.expect(StartTls))
            await far.start_tls(client_context())
            await near.start_tls(listener_identity().context)
            await together(copy(near, far), copy(far, near))

    async def call():
        address = parse_address(f"tcp://127.0.0.1:{listening.getsockname()[1]}")
        with closing(await Connection.open(address)) as connection:
            await authenticate_to_listener(connection, RECEIVER, "s")

    with Receiver(secret="s") as receiver, socket.create_server(("127.0.0.1", 0)) as listening:
        listening.setblocking(False)
        await first(call(), proxy())
        monkeypatch.setenv("PACELINE_TLS", str(write_certificates(tmp_path / "second", AUTHORITY)))
        with pytest.raises(WrongSecret):
            await first(call(), proxy())
