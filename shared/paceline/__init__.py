"""Paceline: distributed PyTorch training that ends with the same weights through any crash or resize.

`__all__` is the whole public API. Its names load on first use, so that `import paceline` loads no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from paceline.base.errors import InputError, JobError, PacelineError

if TYPE_CHECKING:
    from paceline.channel.peers import PeerLost
    from paceline.channel.receiver import Receiver
    from paceline.channel.sender import Sender
    from paceline.channel.tensor_packing import Delivery
    from paceline.client.embedding_optimizer import EmbeddingOptimizer
    from paceline.client.loader.dataset import Dataset
    from paceline.client.loader.loader import Loader
    from paceline.client.params.client import ParamClient
    from paceline.client.params.errors import BarrierBroken, ShardRestarted, ShardUnreachable, TableLost
    from paceline.client.trained_model import TrainedModel, load_model
    from paceline.client.training.training import Training
    from paceline.data.source import Source
    from paceline.data.table.keys import key
    from paceline.launch.local_cluster import LocalCluster
    from paceline.launch.run import Run, dry_run, submit
    from paceline.launch.status import Status
    from paceline.model.embedding import Embedding, EmbeddingBag
    from paceline.model.lm.recipe import LanguageModel
    from paceline.model.recipe import F1, Auc, Perplexity, Recipe
    from paceline.tables.sparse.update_rule import Rule

_NAMES_BY_MODULE = {
    "channel.peers": ["PeerLost"],
    "channel.receiver": ["Receiver"],
    "channel.sender": ["Sender"],
    "channel.tensor_packing": ["Delivery"],
    "client.embedding_optimizer": ["EmbeddingOptimizer"],
    "client.loader.dataset": ["Dataset"],
    "client.loader.loader": ["Loader"],
    "client.params.client": ["ParamClient"],
    "client.params.errors": ["BarrierBroken", "ShardRestarted", "ShardUnreachable", "TableLost"],
    "client.training.training": ["Training"],
    "data.source": ["Source"],
    "data.table.keys": ["key"],
    "launch.local_cluster": ["LocalCluster"],
    "launch.run": ["Run", "dry_run", "submit"],
    "launch.status": ["Status"],
    "client.trained_model": ["TrainedModel", "load_model"],
    "model.embedding": ["Embedding", "EmbeddingBag"],
    "model.lm.recipe": ["LanguageModel"],
    "model.recipe": ["Auc", "F1", "Perplexity", "Recipe"],
    "tables.sparse.update_rule": ["Rule"],
}
_HOMES = {name: f"paceline.{module}" for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = [
    "F1",
    "Auc",
    "BarrierBroken",
    "Dataset",
    "Delivery",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingOptimizer",
    "InputError",
    "JobError",
    "LanguageModel",
    "Loader",
    "LocalCluster",
    "PacelineError",
    "ParamClient",
    "PeerLost",
    "Perplexity",
    "Receiver",
    "Recipe",
    "Rule",
    "Run",
    "Sender",
    "ShardRestarted",
    "ShardUnreachable",
    "Source",
    "Status",
    "TableLost",
    "TrainedModel",
    "Training",
    "dry_run",
    "key",
    "load_model",
    "submit",
]


__version__: str

if not TYPE_CHECKING:  # A type checker that saw it would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version("paceline")
        if name not in _HOMES:
            raise AttributeError(f"module 'paceline' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
