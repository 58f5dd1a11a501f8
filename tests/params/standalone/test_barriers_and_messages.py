"""Barriers and messages between clients."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

from paceline import BarrierBroken, InputError, JobError
from tests.params.standalone.samples import SUM, peek
from tests.system.harness import running

MEMBER = """
import os, sys, paceline
client = paceline.ParamClient(os.environ["URL"], id="doomed", transport=sys.argv[2])
client.barrier(sys.argv[1], members=3, silence=3).result()
input()
"""


def meet(clients, name, kind="send", members=3):
    arrivals = [client.barrier(name, kind, members=members) for client in clients]
    return [arrival.exception() for arrival in arrivals]


def test_a_barrier_opens_after_everyones_pushes(connect, name):
    one, two, three = clients = [connect() for _ in range(3)]
    one.create_sparse_table(name, dim=1, **SUM).result()
    for client in clients:
        client.push_sparse_gradient(name, np.arange(9), torch.ones(9, 1))
    early = [one.barrier(name, members=3), two.barrier(name, members=3)]
    with pytest.raises(BarrierBroken, match=r"receive barrier .* after 1\.5 s, 1 of 3 had come"):
        three.barrier(name, "receive", members=3, timeout=1.5).result()
    one.flush().result()
    assert not any(each.done() for each in early)
    three.barrier(name, members=3).result()
    assert [each.result() for each in early] == [None, None]
    assert peek(one, name, np.arange(9)).unique().tolist() == [3]

    with pytest.raises(InputError, match="members=3, not 2"):
        one.barrier(name, members=2).result()
    waiting = [client.barrier(name, "receive", members=3) for client in (one, two)]
    three.barrier(name, "leave", members=3)
    three.close()
    assert [each.result() for each in waiting] == [None, None]
    two.close()
    assert f"client {two.id!r} closed without leaving" in str(one.barrier(name, members=3).exception())
    assert "no table" in str(one.barrier("absent", members=1).exception())


def test_a_barrier_notices_a_dead_member(cluster, connect, transport, name):
    survivors = [connect(), connect()]
    survivors[0].create_sparse_table(name, dim=1).result()
    command = [sys.executable, "-c", MEMBER, name, transport]
    with running(command, env=os.environ | {"URL": cluster.url}, stdin=subprocess.PIPE):
        assert meet(survivors, name) == [None, None]
    for error in meet(survivors, name):
        assert isinstance(error, BarrierBroken)
        assert "client 'doomed' has been silent for 3 s" in str(error)
    assert meet(survivors, name) == [None, None]


def test_a_message_resolves_to_its_handlers_result(connect, name):
    async def shout(sender, text):
        return text.upper()

    heard = []
    one, other = connect(id=f"{name}-0"), connect(id=name, handlers={"shout": shout})
    other.create_sparse_table(name, dim=1)
    other.on_message("note", lambda sender, value: heard.append((sender, value)))
    other.on_message("dim", lambda sender, table: other.table(table).result().sparse.dim)
    other.on_message("divide", lambda sender, value: 1 / value)
    values = [{1: [b"\xff", None]}, 2.5, "three"]
    for value in values:
        one.send_to_client(name, "note", value)
    one.flush().result()
    assert heard == [(one.id, value) for value in values]
    assert one.send_to_client(name, "shout", "hey").result() == "HEY"
    assert one.send_to_client(name, "dim", name).result() == 1
    with pytest.raises(InputError, match="has no handler for 'shoot'\\. Did you mean 'shout'"):
        one.send_to_client(name, "shoot").result()
    with pytest.raises(JobError, match="raised ZeroDivisionError"):
        one.send_to_client(name, "divide", 0).result()
    with pytest.raises(InputError, match="holds only numbers"):
        one.send_to_client(name, "note", object()).result()


def test_a_slow_handler_runs_once_and_outlasts_the_request_timeout(connect, name):
    def handle(sender, value):
        runs.append(value)
        begun.set()
        sender_has_given_up_on_another.wait()
        return "done"

    runs, begun, sender_has_given_up_on_another = [], threading.Event(), threading.Event()
    connect(id=name, handlers={"work": handle})
    one = connect(connect_timeout=3, request_timeout=2)
    answer = one.send_to_client(name, "work", 5)
    assert begun.wait(60)
    error = one.send_to_client("nobody", "work").exception()
    sender_has_given_up_on_another.set()
    assert "no live clients have the id 'nobody'" in str(error)
    assert (answer.result(), runs) == ("done", [5])


def test_handlers_that_call_each_other_back_do_not_deadlock(connect, name):
    def bouncer(client):
        def bounce(sender, left):
            if left == hops:
                both_have_begun.wait(60)
            client.flush().result(30)
            return 1 + client.send_to_client(sender, "bounce", left - 1).result(30) if left else 0

        return bounce

    hops, both_have_begun = 40, threading.Barrier(2)  # More than a default pool has threads.
    one, other = connect(id=f"{name}-0"), connect(id=f"{name}-1")
    for client in (one, other):
        client.on_message("bounce", bouncer(client))
    answers = [one.send_to_client(other.id, "bounce", hops), other.send_to_client(one.id, "bounce", hops)]
    assert [each.result() for each in answers] == [hops, hops]
