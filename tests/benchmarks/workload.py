"""The training work that Paceline and its peers all do: a 5 M-parameter Llama, 4 x 128 bytes a batch."""

from pydoc_data.topics import topics

import tomli_w

OPTIMIZER = {"lr": 1e-3, "weight_decay": 0.1, "fused": True}
LLAMA = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
}


def write_job(folder, data=None, llama=LLAMA, **train):
    (folder / "text.txt").write_text("\n\n".join(topics.values()), encoding="utf-8")
    train = {"validate_every": 10**6} | train  # The peers write no samples either.
    job = {
        "data": {"path": "text.txt", "max_length": 128, "batch_size": 4, "packing": "concat"} | (data or {}),
        "model": {"recipe": "lm", "config": llama},
        "optimizer": {"name": "adamw", **OPTIMIZER},
        "train": {"steps": 10**6, "batches_per_step": 2, "threads": 1, **train},
        "replicas": {"trainer": 2},
    }
    (folder / "job.toml").write_text(tomli_w.dumps(job))
    return folder / "job.toml"


def write_small_job(folder, shakespeare):
    """For comparing losses, which takes many steps: 0.9 M parameters."""
    data = {"path": str(shakespeare.resolve() / "input.txt"), "validation": 0.1}
    llama = LLAMA | {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4}
    return write_job(folder, data, llama, validation_batches=16)


def plain_parts(path, rank, steps):
    """For a peer: the job's recipe, model and optimizer, and one rank's batches, already in memory."""
    import torch

    from paceline import Loader
    from paceline.config.load import load_job
    from paceline.model.load import build_model, load_recipe

    torch.set_num_threads(1)
    recipe = load_recipe(load_job(path))
    model = build_model(recipe, seed=0)
    groups = [
        {"params": [each for each in model.parameters() if each.ndim > 1]},
        {"params": [each for each in model.parameters() if each.ndim < 2], "weight_decay": 0.0},
    ]
    count = steps * load_job(path).train.batches_per_step
    with Loader.from_job(path, shard_rank=0, num_shards=1) as loader:
        batches = [loader.get_batch() for _ in range(count)][rank::2]
    return recipe, model, torch.optim.AdamW(groups, **OPTIMIZER), batches
