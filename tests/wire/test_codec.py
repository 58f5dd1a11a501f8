import random
import warnings

import msgpack
import numpy as np
import pytest
import torch

from paceline.base.errors import MessageError
from paceline.wire.array import Array
from paceline.wire.codec import decode, encode, message_types
from paceline.wire.messages.data import Encoded
from paceline.wire.messages.shards import Folded
from paceline.wire.tensors import bytes_of, dtype_name

DTYPES = sorted(
    {value for value in vars(torch).values() if isinstance(value, torch.dtype) and ".q" not in str(value)},
    key=str,
)


def to_array(tensor):
    return Array(dtype=dtype_name(tensor.dtype), shape=tuple(tensor.shape), data=bytes_of(tensor))


def to_tensor(array):
    tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype))
    if tensor.numel():
        bytes_of(tensor)[:] = array.data
    return tensor


def carried(array):
    return decode(encode(Encoded(arrays={"it": array}, tally={}))).arrays["it"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_tensors_of_every_dtype_and_layout(dtype):
    high = 2 if dtype is torch.bool else 256
    raw = torch.randint(
        high, (3, 4 * dtype.itemsize), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    elements = raw.numpy().reshape(3, 4, dtype.itemsize)
    with warnings.catch_warnings(action="ignore"):
        for select in (
            lambda x: x,
            lambda x: x[1, 2],
            lambda x: x[:0],
            lambda x: x[:, ::2],
            lambda x: x.swapaxes(0, 1),
        ):
            tensor = select(raw.view(dtype))
            back = to_tensor(carried(to_array(tensor)))
            assert (back.dtype, back.shape) == (dtype, tensor.shape)
            assert bytes(bytes_of(back)) == select(elements).tobytes()


def test_lazy_and_expanded_tensors():
    for tensor in (torch.tensor([1 + 2j]).conj(), torch.ones(1, requires_grad=True).expand(2, 3)):
        assert torch.equal(to_tensor(carried(to_array(tensor))), tensor)


@pytest.mark.parametrize(
    "array", [np.arange(6, dtype=">i4").reshape(2, 3).T, np.zeros((0, 3)), np.array(True)]
)
def test_numpy_arrays(array):
    back = carried(Array.from_numpy(array)).to_numpy()
    assert (back.shape, back.dtype.name, back.tolist()) == (array.shape, array.dtype.name, array.tolist())


def test_a_contiguous_tensor_is_not_copied():
    tensor = torch.zeros(4, dtype=torch.bfloat16)
    array = to_array(tensor)
    tensor += 1
    assert to_tensor(array).tolist() == [1] * 4


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ([1], "a message is a map"),
        ({"v": 2, "type": "Stop"}, "protocol version 2"),
        ({"v": 1, "type": "Stopp"}, "Did you mean 'Stop'"),
        ({"v": 1, "type": "Dismiss", "generation": 2**64 - 1}, "generation"),
        ({"v": 1, "type": "Scale", "replicas": {"trainer": 10**9}}, "replicas"),
        ({"v": 1, "type": "Progress", "run": "", "line": {}}, "a figure is missing"),
        ({"v": 1, "type": "Push", "generation": 1, "index": 2, "count": 2}, "no batch 2 of 2"),
        ({"v": 1, "type": "Notice"}, "text: Field required"),
        ({"v": 1, "type": "Folded", "shard": "", "generation": 1, "step": 1,
          "squares": {"dtype": "float64", "shape": [2**40], "data": b""}}, "bytes of data"),
    ],
)  # fmt: skip
def test_a_malformed_message_says_why(fields, cause):
    with pytest.raises(MessageError, match=cause):
        decode(msgpack.packb(fields))


def test_mangled_bytes_raise_nothing_but_a_message_error():
    good, rng = (
        encode(Folded(shard="s", generation=1, step=1, squares=Array.from_numpy(np.ones(2)))),
        random.Random(0),
    )
    refused = 0
    for _ in range(3000):
        mangled = bytearray(good[: rng.choice([len(good), rng.randrange(1, len(good))])])
        mangled[rng.randrange(len(mangled))] = rng.randrange(256)
        try:
            decode(mangled)
        except MessageError:
            refused += 1
    assert refused > 2000


def test_the_protocol_page_lists_every_message(pytestconfig):
    page = "".join(path.read_text() for path in sorted(pytestconfig.rootpath.glob("docs/*.md")))
    for name, kind in message_types().items():
        if not kind.__subclasses__() or name == "ShardState":
            row = next((line for line in page.splitlines() if line.startswith(f"| `{name}`")), "")
            inherited = kind.__base__.model_fields.keys()
            assert row, name
            assert all(f"`{field}`" in row for field in kind.model_fields.keys() - inherited), name
