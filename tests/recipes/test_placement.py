"""Each built-in recipe computes wherever its model lies, in bfloat16, and compiled."""

import pytest
import torch

import paceline
from paceline.config.job import TrainerJob
from paceline.model.load import build_model, load_recipe
from tests.recipes.samples import LLAMA, write_clicks, write_pictures
from tests.system.harness import write_text

COLUMNS = {"label": "clicked", "categorical": ["user"], "multi_valued": ["tags"], "numeric": ["price"]}
JOBS = {
    "lm": ({"config": LLAMA}, {"path": "text.txt", "max_length": 32}),
    "ctr": ({}, {"kind": "table", "path": "clicks.csv", **COLUMNS}),
    "gan": ({"width": 4}, {"kind": "image", "path": "pictures", "crop_size": 16}),
}


@pytest.fixture(params=JOBS)
def parts(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_text(tmp_path / "text.txt", 20, 0)
    write_clicks(tmp_path / "clicks.csv", 20)
    write_pictures(tmp_path / "pictures", 8)
    options, data = JOBS[request.param]
    recipe = load_recipe(TrainerJob.parse({"model": {"recipe": request.param, **options}, "data": data}))
    model = build_model(recipe, 0)
    recipe.tables.open(lambda name, keys, training, out: out.fill(0.1))
    return recipe, model, paceline.Loader(**data).get_batch()


def total_loss(recipe, model, batch):
    torch.manual_seed(0)
    loss = recipe.loss(model, batch)
    return sum(loss.values()) if isinstance(loss, dict) else loss


def test_no_tensor_is_made_on_the_default_device(parts):
    """It needs no GPU: under another default, a tensor that does not follow the model is misplaced."""
    recipe, model, _ = parts
    expected = total_loss(*parts)
    with torch.device("meta"):
        assert total_loss(*parts) == expected
        preview = recipe.preview(model.eval())
    assert not (isinstance(preview, torch.Tensor) and preview.is_meta)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_bfloat16_gives_nearly_the_same_loss_in_float32(parts, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    recipe, model, batch = parts
    model, batch = model.to(device), {name: tensor.to(device) for name, tensor in batch.items()}
    with torch.autocast(device, torch.bfloat16):
        loss = total_loss(recipe, model, batch)
    loss.backward()
    torch.testing.assert_close(loss, total_loss(recipe, model, batch), rtol=0.02, atol=0)
    assert all(each.grad.isfinite().all() for each in model.parameters())
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        recipe.preview(model.eval())


def test_compiling_changes_no_loss(parts):
    recipe, model, batch = parts
    expected, graphs = total_loss(*parts), []
    recipe.loss = torch.compile(recipe.loss, backend=lambda graph, _: graphs.append(graph) or graph)
    loss = total_loss(recipe, model, batch)
    loss.backward()
    assert graphs
    torch.testing.assert_close(loss, expected)
