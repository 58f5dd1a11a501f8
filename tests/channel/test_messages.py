"""What arrives is what was sent, on both carriers."""

import gc
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from paceline import InputError
from paceline.channel.receiver import Receiver
from paceline.channel.sender import Sender
from paceline.wire.tensors import bytes_of
from tests.channel.peers import numbered
from tests.wire.test_codec import DTYPES

LARGER_THAN_ANY_BUFFER = 64 << 20


def test_both_ends_report_their_carrier(pair, carrier):
    sender, receiver = pair(carrier)
    assert (sender.carriers, receiver.carriers) == ({"r": carrier}, {"s": carrier})


@pytest.mark.parametrize("columns", [2, 30_001])
def test_every_dtype_and_layout_in_one_message(pair, carrier, columns):
    sender, receiver = pair(carrier)
    layouts = [
        lambda x: x,
        lambda x: x[1, 1],
        lambda x: x[:0],
        lambda x: x[:, ::2],
        lambda x: x.swapaxes(0, 1),
    ]
    sent, expected = [], []
    with warnings.catch_warnings(action="ignore"):
        for dtype in DTYPES:
            raw = torch.randint(2 if dtype is torch.bool else 256, (3, columns * dtype.itemsize)).byte()
            sent += [layout(raw.view(dtype)) for layout in layouts]
            expected += [layout(raw.numpy().reshape(3, columns, -1)).tobytes() for layout in layouts]
        sender.send("r", *sent)
        tensors = receiver.receive().tensors
    assert [(each.dtype, each.shape) for each in tensors] == [(each.dtype, each.shape) for each in sent]
    assert [bytes(bytes_of(each)) for each in tensors] == expected


@pytest.mark.parametrize("count", [0, 1, 5000])
def test_any_number_of_tensors(pair, carrier, count):
    sender, receiver = pair(carrier)
    sender.send("r", *(torch.full((9,), number) for number in range(count)))
    assert [each.tolist() for each in receiver.receive().tensors] == [[number] * 9 for number in range(count)]


@pytest.mark.parametrize("meta", [None, 0, "", b"\0", {"step": 2**63, 7: [1.5, None, {"deep": True}]}])
def test_meta_comes_with_its_sender(pair, meta):
    sender, receiver = pair()
    sender.send("r", meta=meta)
    assert receiver.receive() == ("s", (), meta)


def test_large_meta_beside_tensors(pair, carrier):
    sender, receiver = pair(carrier)
    sender.send("r", torch.ones(3), meta=list(range(10**6)))
    _, (tensor,), meta = receiver.receive()
    assert (tensor.tolist(), meta) == ([1, 1, 1], list(range(10**6)))


def test_lazy_tensors_arrive_as_their_values(pair):
    sender, receiver = pair()
    lazy = torch.tensor([1 + 2j]).conj()
    sender.send("r", lazy, lazy.imag, torch.ones(1).expand(2))
    assert [each.tolist() for each in receiver.receive().tensors] == [[1 - 2j], [-2], [1, 1]]


def test_a_parameter_arrives_as_a_plain_tensor(pair):
    sender, receiver = pair()
    sender.send("r", torch.nn.Parameter(torch.ones(2)))
    (tensor,) = receiver.receive().tensors
    assert (type(tensor), tensor.requires_grad, tensor.add_(1).tolist()) == (torch.Tensor, False, [2, 2])


def test_the_queue_fills_while_nobody_receives(pair, carrier):
    sender, receiver = pair(carrier)
    tensor = torch.arange(LARGER_THAN_ANY_BUFFER // 8 + 3)
    sender.send("r", tensor)
    assert torch.equal(receiver.receive().tensors[0], tensor)


def test_tensors_belong_to_their_holders(pair, carrier):
    """The sender overwrites its tensor at once, and the receiver holds far more than the queue does."""
    sender, receiver = pair(carrier, max_messages=2, max_bytes=2 << 20)
    reused, held = torch.empty(1 << 18), {}
    for number in range(60):
        sender.send("r", reused.fill_(number))
        reused.fill_(-1)
        (tensor,) = receiver.receive().tensors
        if number % 3:
            held[number] = tensor[1:].numpy()
    sender.close()
    receiver.close()
    assert all((values == number).all() for number, values in held.items())


def test_closing_delivers_what_was_sent(pair, carrier):
    sender, receiver = pair(carrier)
    for number in range(30):
        sender.send("r", numbered(0, number), meta=number)
    sender.close()
    assert receiver.queued == 30
    receiver.close()
    assert [torch.equal(each.tensors[0], numbered(0, each.meta)) for each in receiver] == [True] * 30


@pytest.mark.parametrize("limits", [{"max_messages": 3}, {"max_bytes": 3 << 20}])
def test_a_full_queue_holds_the_sender_back(pair, carrier, limits, until):
    sender, receiver = pair(carrier, **limits)

    def send_all():
        with sender:
            for number in range(100):
                sender.send("r", torch.full((1 << 18,), float(number)))

    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(send_all)
        receiver.wait(1)
        for number in range(100):
            until(lambda number=number: receiver.queued >= min(3, 100 - number))
            assert receiver.queued <= 3
            assert number > 10 or not sending.done()
            assert receiver.receive().tensors[0][-1] == number
        sending.result()
    assert list(receiver) == []


def test_many_threads_share_both_ends(pair, carrier):
    sender, receiver = pair(carrier, max_messages=4)
    receiver.wait(1)

    def send_all(thread):
        for number in range(30):
            sender.send("r", numbered(thread, number), meta=[thread, number])

    with ThreadPoolExecutor(7) as threads:
        consumers = [threads.submit(list, receiver) for _ in range(3)]
        with sender:
            list(threads.map(send_all, range(4)))
        shares = [consumer.result() for consumer in consumers]
    received = [each for share in shares for each in share]
    assert sorted(each.meta for each in received) == [[t, n] for t in range(4) for n in range(30)]
    assert all(torch.equal(each.tensors[0], numbered(*each.meta)) for each in received)
    for share in shares:
        numbers = [each.meta[1] for each in share if each.meta[0] == 0]
        assert numbers == sorted(numbers)


def test_one_sender_reaches_many_receivers():
    with Receiver() as left, Receiver() as right, Sender() as sender:
        sender.connect(left.address, 0)
        sender.connect(right.address, 1)
        sender.send(1, meta="right")
        sender.send(0, meta="left")
        assert (left.receive(), right.receive()) == ((sender.id, (), "left"), (sender.id, (), "right"))


@pytest.mark.parametrize(
    ("arguments", "meta", "cause"),
    [
        (["nobody"], None, r"no receiver 'nobody' among \['r'\]"),
        (["r", [torch.ones(1)]], None, "expected a tensor, not list"),
        (["r", torch.ones(2).to_sparse()], None, "cannot be sent"),
        (["r", torch.ones(2, device="meta")], None, "cannot be sent"),
        (["r", torch.ones([1] * 65)], None, "over 64 dimensions"),
        (["r"], {"set": {1}}, "this meta cannot be sent"),
        (["r"], {(1, 2): 3}, "this meta cannot be sent"),
        (["r"], 2**64, "this meta cannot be sent"),
        (["r"], bytes(20_000_000), "a message of 20,000,005 bytes is over"),
        (["r", torch.ones(1).expand(2**40)], None, "limit of 20,000,000; split it, or raise `max_bytes`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_fails_that_call_alone(pair, arguments, meta, cause):
    sender, receiver = pair(max_bytes=20_000_000)
    with pytest.raises(InputError, match=cause):
        sender.send(*arguments, meta=meta)
    sender.send("r", meta="next")
    assert receiver.receive().meta == "next"


def test_nothing_is_left_behind(pair, carrier):
    def use():
        sender, receiver = pair(carrier)
        sender.send("r", torch.ones(1 << 20))
        receiver.receive()
        sender.close()
        receiver.close()

    def resources():
        process = psutil.Process()
        maps = process.memory_maps(grouped=False) if psutil.LINUX else []
        return process.num_fds(), set(threading.enumerate()), {m.addr for m in maps if "memfd" in m.path}

    use()  # libuv keeps a pipe from its first use on.
    gc.collect()
    files, threads, maps = resources()
    use()
    # What earlier tests left may end meanwhile, so only growth counts.
    files_now, threads_now, maps_now = resources()
    assert (max(files_now - files, 0), threads_now - threads, maps_now - maps) == (0, set(), set())
