"""What a rank under FSDP holds in memory. tests/system/test_allreduce.py has its bits."""

from types import SimpleNamespace

import psutil
import torch
from torch import nn

import paceline
from paceline.collective.deterministic_pool import DeterministicPool
from paceline.collective.group import Group
from paceline.config.tensor_spec import TensorSpec
from paceline.model.load import build_model
from paceline.model.placement import Placement
from paceline_trainer.modes.allreduce.sharded_model import ShardedModel


class Wide(paceline.Recipe):
    def build(self):
        return nn.Sequential(*(nn.Linear(self.options["width"], self.options["width"]) for _ in range(6)))

    def loss(self, model, batch):
        raise NotImplementedError


def test_a_model_on_disk_has_the_same_first_values():
    recipe = Wide({"width": 600})
    mapped, plain = (build_model(recipe, 3, on_disk=each) for each in (True, False))
    files = [
        each.addr.split("-") for each in psutil.Process().memory_maps(grouped=False) if each.perms == "rw-s"
    ]
    for ours, theirs in zip(mapped, plain, strict=True):
        assert torch.equal(ours.weight, theirs.weight)
        assert any(int(start, 16) <= ours.weight.data_ptr() < int(stop, 16) for start, stop in files)


def test_under_bfloat16_one_layer_is_gathered_at_a_time_and_in_16_bits():
    model, placement = Wide({"width": 64}).build(), Placement(torch.device("cpu"), "bfloat16")
    specs = [
        TensorSpec(name=name, dtype="float32", shape=each.shape) for name, each in model.named_parameters()
    ]
    sharded = ShardedModel(
        SimpleNamespace(model=model, placement=placement), specs, DeterministicPool(placement.device)
    )
    sharded.join(Group(SimpleNamespace(), 0, 1))
    for fold in sharded.folds:
        fold.begin_wave([(0, 1.0)])
    sharded.is_last_micro_batch, held, saved = True, [], []

    def look(tensor):
        held.append(sum(unit.memory.untyped_storage().nbytes() for unit in sharded.units))
        saved.append(tensor)
        return tensor

    with sharded.computing(), torch.autograd.graph.saved_tensors_hooks(look, look):
        with placement.autocast():
            loss = model(torch.ones(3, 64)).sum()
        loss.backward()
    assert set(held) == {64 * 64 * 2 + 64 * 4}
    weights = [each for each in saved if each.shape == (64, 64)]
    assert weights and not any(each.untyped_storage().nbytes() for each in weights)
    assert all(mean.any() for fold in sharded.folds for mean in fold.mean.values())
