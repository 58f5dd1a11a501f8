import pytest
import torch

from paceline.base.errors import InputError
from paceline_trainer.mutation_check import MutationCheck


@pytest.fixture
def parameters():
    sizes = {torch.float32: (600, 1000), torch.bfloat16: (), torch.float16: (0, 3), torch.float64: (7,)}
    return [torch.nn.Parameter(torch.zeros(size, dtype=dtype)) for dtype, size in sizes.items()]


@pytest.fixture
def check(parameters):
    (check := MutationCheck()).watch(parameters)
    return check


@pytest.mark.parametrize(("which", "element"), [(0, 0), (0, 599_999), (1, 0), (3, 6)])
@pytest.mark.parametrize(("wholly", "batches"), [(True, 1), (False, 6)])
def test_a_write_to_any_element_is_noticed_within_one_round(
    check, parameters, which, element, wholly, batches
):
    with pytest.raises(InputError, match="changes parameters in place"):
        for _ in range(batches):
            with check.checking(wholly=wholly):
                parameters[which].data.view(-1)[element] += 1


def test_new_weights_between_batches_break_nothing(check, parameters):
    for wholly in [True, False] * 6:
        with check.checking(wholly=wholly):
            parameters[0].data.clamp_(-100, 100)
        for each in parameters:
            each.data += 1
    assert parameters[1] == 12


def test_a_write_is_noticed_in_any_memory_format():
    weight = torch.nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last).weight
    (check := MutationCheck()).watch([weight])
    with pytest.raises(InputError, match="changes parameters in place"), check.checking(wholly=True):
        weight.data.add_(1)
