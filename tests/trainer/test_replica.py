import numpy as np
import pytest
import torch

from paceline.base.errors import InputError
from paceline.channel.memory import allocate
from paceline.config.job import TrainerJob
from paceline.config.train import TrainConfig
from paceline.model.placement import Placement
from paceline.model.replica import Replica
from paceline.tables.dense.views import view
from paceline.wire.messages.training import Task
from paceline_trainer.flat_buffers import FlatBuffers

ROWS = np.linspace(-1, 1, 250, dtype=np.float32).reshape(5, 50)
NO_DROPOUT = "model[1].p = 0.0"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

RECIPE = """
import torch, paceline

class Probe(paceline.Recipe):
    def build(self):
        return torch.nn.Sequential(torch.nn.Linear(50, 50), torch.nn.Dropout(), torch.nn.Dropout().eval())

    def loss(self, model, batch):
        if self.options["also"]:
            exec(self.options["also"])
        return model(batch["x"]).square().mean()
"""


def compute(tmp_path, also="", tasks=(("train", 0),), parts=(ROWS,), recipe=RECIPE, **train):
    """Each task's loss, and the last gradient."""
    (tmp_path / "probe.py").write_text(recipe)
    model = {"recipe": f"{tmp_path}/probe.py:Probe", "also": also}
    replica = Replica(TrainerJob.parse({"data": {"path": "x"}, "model": model}))
    memory, gradients = allocate(replica.layout.size), allocate(replica.layout.size)
    replica.write_first_values(memory)
    replica.prepare(TrainConfig(**{"steps": 1, "device": "cpu", **train}))
    binding = FlatBuffers(replica, views="device" not in train)
    binding.bind(
        {piece.tensor.name: view(memory, piece) for piece in replica.layout.pieces}, memory, gradients
    )
    binding.load(parameters=True)
    for kind, number in tasks:
        replica.begin(Task(kind=kind, step=0, index=0, number=number), 0, None)
        batch = [{"x": rows} for rows in parts]
        if kind == "train":
            figures, _ = binding.writer.write_gradient(batch)
        else:
            figures = replica.evaluate(replica.micro_batches(batch)[0].batch)
        yield figures.values["loss"], np.frombuffer(gradients, np.float32).tolist()


def test_random_state_follows_the_batchs_number_alone(tmp_path):
    first, other, _, again = compute(
        tmp_path, tasks=[("train", 0), ("train", 1), ("validate", 0), ("train", 0)]
    )
    assert first == again != other


def test_modules_keep_the_mode_that_build_gave_them(tmp_path):
    check = "assert [module.training for module in model] == [torch.is_grad_enabled()] * 2 + [False]"
    assert len(list(compute(tmp_path, check, [("train", 0), ("validate", 0), ("train", 1)]))) == 3


@pytest.mark.parametrize(
    "also",
    ["model[0].weight.data = model[0].weight.data * 1", "with torch.no_grad(): model[0].bias.clamp_(-9, 9)"],
)
def test_a_recipe_that_touches_its_parameters_is_refused(tmp_path, also):
    with pytest.raises(InputError, match="changes parameters in place"):
        list(compute(tmp_path, also))


def test_micro_batches_give_the_whole_batchs_loss_and_gradient(tmp_path):
    (whole,), (cut,) = (
        compute(tmp_path, NO_DROPOUT, parts=parts) for parts in ([ROWS], [ROWS[:3], ROWS[3:]])
    )
    assert cut[0] == pytest.approx(whole[0])
    assert cut[1] == pytest.approx(whole[1], abs=1e-7)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_model_with_memory_of_its_own_gives_the_same_gradient_and_repeats_it(tmp_path, device):
    (viewed,) = compute(tmp_path, NO_DROPOUT)
    check = f"{NO_DROPOUT}; assert batch['x'].device.type == model[0].weight.device.type == '{device}'"
    (copied,) = compute(tmp_path, check, device=device)
    assert copied[1] == pytest.approx(viewed[1], abs=1e-5)
    first, other, again = compute(tmp_path, tasks=[("train", 0), ("train", 1), ("train", 0)], device=device)
    assert first == again != other


def test_bfloat16_computes_in_it_and_keeps_the_parameters_in_float32(tmp_path):
    check = "assert (model(batch['x']).dtype, model[0].weight.dtype) == (torch.bfloat16, torch.float32)"
    (wide,), (narrow,) = (
        compute(tmp_path, NO_DROPOUT),
        compute(tmp_path, f"{NO_DROPOUT}; {check}", precision="bfloat16"),
    )
    assert wide[1] != narrow[1] == pytest.approx(wide[1], abs=1e-3)


def test_compile_compiles_the_loss(tmp_path, monkeypatch):
    """With dynamo's plainest back end, since building C++ kernels takes most of a minute."""
    graphs, compile = [], torch.compile

    def back_end(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(
        torch, "compile", lambda function, **more: compile(function, backend=back_end, **more)
    )
    assert list(compute(tmp_path, compile=True)) == list(compute(tmp_path))
    assert graphs


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_missing_gpu_is_refused():
    assert Placement.of("auto").device.type in ("cpu", "mps")
    with pytest.raises(InputError, match='Set it to "auto" or "cpu"'):
        Placement.of("cuda")


def test_a_models_own_train_method_runs_before_the_first_batch_too(tmp_path):
    """Or a fresh trainer would differ from one that has validated."""
    (tmp_path / "probe.py").write_text(RECIPE)
    model = {"recipe": f"{tmp_path}/probe.py:Probe", "also": ""}
    replica, modes = Replica(TrainerJob.parse({"data": {"path": "x"}, "model": model})), []
    replica.prepare(TrainConfig(steps=1, device="cpu"))
    replica.model.train = lambda mode=True: modes.append(mode)
    replica.begin(Task(kind="train", step=0, index=0), 0, None)
    assert modes == [True]


HEADS = """
import torch, paceline

class Probe(paceline.Recipe):
    def build(self):
        return torch.nn.ModuleDict({name: torch.nn.Linear(50, 50) for name in ("backbone", "one", "other")})

    def loss(self, model, batch):
        shared = model.backbone(batch["x"])
        one, other = (head(shared).square().mean() for head in (model.one, model.other))
        losses = {"one": one, "other": other}
        return {name: losses[name] for name in self.options["also"]} or one + other
"""


def test_a_backbone_that_no_loss_owns_learns_from_all_of_them(tmp_path):
    ((_, apart),) = compute(tmp_path, ["one", "other"], recipe=HEADS)
    ((_, summed),) = compute(tmp_path, [], recipe=HEADS)
    assert apart == pytest.approx(summed, abs=1e-7)
    with pytest.raises(InputError, match="also depends on the parameters of 'backbone'"):
        list(compute(tmp_path, ["one"], recipe=HEADS))
