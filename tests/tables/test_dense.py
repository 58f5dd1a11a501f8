"""A table gives torch.optim's result, and the same bits however it is cut or restored."""

import math

import pytest
import torch

from paceline.base.errors import InputError
from paceline.channel.memory import allocate
from paceline.checkpoint.shard_file import CheckpointReader, write_shard_file
from paceline.config.optimizer import CLASSES, OptimizerConfig
from paceline.config.tensor_spec import ELEMENT_WISE, TensorSpec
from paceline.tables.dense.layout import ALIGNMENT, BLOCK, cut, lay_out
from paceline.tables.dense.optimizers import check_optimizer
from paceline.tables.dense.table import DenseTable
from paceline.tables.dense.views import view
from paceline.wire.messages.model import Stored

OPTIMIZERS = [
    *((name, {"lr": 0.01}) for name in ELEMENT_WISE),
    ("sgd", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("sgd", {"lr": 0.1, "momentum": 0.9, "fused": True}),
    ("adam", {"lr": 0.01, "amsgrad": True, "betas": [0.8, 0.9], "fused": False}),
    ("rmsprop", {"lr": 0.01, "centered": True, "momentum": 0.5}),
]


def specs(arguments):
    shapes = {"odd": (3, 4099), "scalar": (), "empty": (0, 4), "large": (70_001,), "late": (37,)}
    return (
        TensorSpec(name="frozen", dtype="float32", shape=(5000,), role="frozen"),
        *(
            TensorSpec(name=name, dtype="float32", shape=shape, optimizer=arguments)
            for name, shape in shapes.items()
        ),
        TensorSpec(name="half", dtype="bfloat16", shape=(9001,), optimizer=arguments),
        TensorSpec(name="double", dtype="float64", shape=(4097,), optimizer=arguments),
        TensorSpec(name="count", dtype="int64", shape=(), role="buffer"),
    )


def noise(whole, seed):
    memory, generator = allocate(whole.size), torch.Generator().manual_seed(seed)
    for piece in whole.pieces:
        view(memory, piece).copy_(torch.randn(piece.tensor.count, generator=generator) * 2)
    return memory


class Sharded:
    def __init__(self, whole, name, count):
        self.whole, self.memory = whole, noise(whole, -1)
        self.tables = [
            DenseTable(part, name, self.memory[part.offset :][: part.size], threads=1 + (count > 1) * 2)
            for part in cut(whole, count)
        ]

    def step(self, number):
        for seed, share in ((2 * number, 1), (2 * number + 1, 0.25)):
            pushed = noise(self.whole, seed)
            for table in self.tables:
                table.fold([(pushed[table.part.offset :], share)])
        squares = [square for table in self.tables for square in table.squares().tolist()]
        for table in self.tables:
            table.step({"late"} if number == 0 else (), clip_scale=0.7, lr_factor=1 / (number + 1))
        return squares


@pytest.fixture(autouse=True)
def _one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(("name", "arguments"), OPTIMIZERS)
def test_cuts_and_checkpoints_change_no_bit(tmp_path, name, arguments):
    whole = lay_out(specs(arguments))
    single = Sharded(whole, name, 1)
    expected = [single.step(number) for number in range(4)]
    for before, after in ((2, 5), (7, 1), (40, 3)):
        first = Sharded(whole, name, before)
        assert [first.step(number) for number in range(2)] == expected[:2]
        files = (
            write_shard_file(str(tmp_path), f"{n}.bin", table.state()) for n, table in enumerate(first.tables)
        )
        reader = CheckpointReader(Stored(folder=str(tmp_path), files=tuple(files)))
        second = Sharded(whole, name, after)
        second.memory[:] = bytes(whole.size)
        for table in second.tables:
            table.restore(reader)
        assert [second.step(number) for number in range(2, 4)] == expected[2:]
        assert second.memory == single.memory


@pytest.mark.parametrize(("name", "arguments"), OPTIMIZERS)
def test_the_result_is_torch_optims(name, arguments):
    whole = lay_out(
        tuple(spec for spec in specs(arguments) if spec.dtype == "float32" and spec.role == "trained")
    )
    sharded = Sharded(whole, name, 3)
    parameters = [view(sharded.memory, piece).clone() for piece in whole.pieces]
    plain = {key: tuple(v) if isinstance(v, list) else v for key, v in arguments.items() if key != "fused"}
    optimizer = getattr(torch.optim, ELEMENT_WISE[name])(parameters, **plain)
    for number in range(3):
        squares = sharded.step(number)
        one, other = noise(whole, 2 * number), noise(whole, 2 * number + 1)
        means = [view(one, piece).lerp(view(other, piece), 0.25) for piece in whole.pieces]
        assert math.fsum(squares) == pytest.approx(float(torch.cat(means).double().square().sum()), rel=1e-12)
        for piece, parameter, mean in zip(whole.pieces, parameters, means, strict=True):
            parameter.grad = None if (piece.tensor.name, number) == ("late", 0) else mean * 0.7
        optimizer.param_groups[0]["lr"] = arguments["lr"] / (number + 1)
        optimizer.step()
    torch.testing.assert_close([view(sharded.memory, piece) for piece in whole.pieces], parameters)


@pytest.mark.parametrize("count", [1, 2, 3, 100])
def test_parts_cover_every_element_once_in_whole_aligned_blocks(count):
    tensors = specs({})
    parts = cut(lay_out(tensors), count)
    reached = dict.fromkeys((tensor.name for tensor in tensors), 0)
    for part in parts:
        for piece in part.pieces:
            assert (piece.start % BLOCK, piece.offset % ALIGNMENT, part.offset % ALIGNMENT) == (0, 0, 0)
            assert reached[piece.tensor.name] == piece.start
            assert piece.tensor.role != "frozen" or (part is parts[-1] and piece.offset >= part.moving_size)
            reached[piece.tensor.name] = piece.stop
    assert reached == {tensor.name: tensor.count for tensor in tensors}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"clip": 1}, "Did you mean 'clip_norm'"),
        ({"lr": -1}, "Invalid learning rate"),
        ({"lr": "high"}, "refuses"),
    ],
)
def test_wrong_arguments_are_named(arguments, cause):
    with pytest.raises(InputError, match=cause):
        check_optimizer("adamw", [{}, arguments])


@pytest.mark.parametrize("name", CLASSES)
def test_a_recipe_may_turn_off_the_weight_decay_of_any_optimizer(name):
    tensor = TensorSpec(name="norm", dtype="float32", shape=(1, 1), optimizer={"weight_decay": 0.0})
    arguments = OptimizerConfig(name=name).arguments(tensor)
    check_optimizer(name, [arguments])
    assert not arguments.get("weight_decay")
