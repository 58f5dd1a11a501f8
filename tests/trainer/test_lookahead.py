import pytest
import torch

from paceline_trainer.modes.async_lookahead import Lookahead


@pytest.mark.parametrize(
    ("passed", "behind", "most", "ahead"),
    [(1, 0, 9, 0), (2, 0, 9, 1), (2, 1, 9, 2), (8, 0, 3, 3), (4, 0, 0, 0)],
)
def test_weights_that_gain_one_in_each_update_are_met_where_they_will_be(passed, behind, most, ahead):
    model = torch.nn.Linear(1, 1)
    model.bias.requires_grad_(False)
    lookahead = Lookahead(model)
    for version in (0, passed, 2 * passed):
        for parameter in model.parameters():
            parameter.data.fill_(version)
        lookahead.advance(version, behind=behind, most=most)
        assert (model.weight.item(), model.bias.item()) == (version + (ahead if version else 0), version)
