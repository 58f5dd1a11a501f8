import pytest
import torch

import paceline
from paceline.base.errors import InputError
from paceline.config.data import DataConfig
from paceline.config.load import load_job
from paceline.config.optimizer import OptimizerConfig
from paceline.model.gan import Gan, GanOptions
from paceline_launcher.commands.init import write_job
from paceline_trainer.tools.model_tools import describe_model
from tests.data.image.samples import write_database


def recipe_for(options=None, **data):
    torch.manual_seed(0)
    settings = {"kind": "image", "path": "x", "crop_size": 8, **data}
    return Gan({"width": 4, "latent": 5, **(options or {})}, DataConfig.parse(settings))


@pytest.mark.parametrize(("size", "channels"), [(8, 3), (15, 1), (28, 1), (64, 3), (99, 3)])
def test_pictures_have_the_jobs_size_and_channels(size, channels):
    recipe = recipe_for(crop_size=size, channels=channels)
    model = recipe.build()
    losses = recipe.loss(model, {"images": torch.zeros(1, channels, size, size)})
    assert losses.keys() == {recipe.optimizer_of(name) for name, _ in model.named_parameters()}
    assert all(loss.isfinite() for loss in losses.values())
    pictures = recipe.sample(model.eval(), prompt="", length=65, temperature=1)
    assert pictures.shape == (65, channels, size, size)
    assert pictures.abs().max() <= 1


def test_each_players_step_lowers_its_own_loss_on_lsun(tmp_path):
    write_database(tmp_path / "bedroom_train_lmdb", range(16))
    batch = paceline.Loader(tmp_path, kind="image", crop_size=8, batch_size=16).get_batch()
    recipe = recipe_for()
    model = recipe.build()

    def loss_of(name):
        torch.manual_seed(1)
        return recipe.loss(model, batch)[name]

    for name, player in model.named_children():
        (before := loss_of(name)).backward(inputs=list(player.parameters()))
        torch.optim.Adam(player.parameters(), lr=1e-4).step()
        assert loss_of(name) < before


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({}, {"kind": "text", "crop_size": 64}, 'needs data.kind = "image"'),
        ({}, {"crop_size": 7}, "crop_size of at least 8"),
        ({"widht": 4}, {}, "Did you mean 'width'"),
        ({"latent": 0}, {}, "model: latent"),
    ],
)
def test_settings_that_cannot_work_are_refused(options, data, message):
    with pytest.raises(InputError, match=message):
        recipe_for(options, **data).build()


def test_a_prompt_is_refused():
    recipe = recipe_for()
    with pytest.raises(InputError, match="takes no prompt"):
        recipe.sample(recipe.build(), prompt="a hat", length=1, temperature=1)


def test_init_writes_the_recipes_own_defaults(tmp_path):
    write_job("gan", tmp_path)
    job = load_job(tmp_path / "job.toml")
    assert GanOptions.of(job.model.options) == GanOptions()
    assert job.optimizer == OptimizerConfig.parse(Gan().default_optimizer())
    assert describe_model(job).startswith("DCGAN with 6,")
