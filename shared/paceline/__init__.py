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
    from paceline.data.source import Source
    from paceline.data.table.keys import key
    from paceline.launch.local_cluster import LocalCluster
    from paceline.launch.run import Run, dry_run, submit
    from paceline.launch.status import Status
    from paceline.model.embedding import Embedding, EmbeddingBag
    from paceline.model.lm.recipe import LanguageModel
    from paceline.model.recipe import Auc, Perplexity, Recipe
    from paceline.tables.sparse.rule import Rule

__all__ = [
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
    "dry_run",
    "key",
    "submit",
]

_HOMES = {
    "Auc": "paceline.model.recipe",
    "BarrierBroken": "paceline.client.params.errors",
    "Dataset": "paceline.client.loader.dataset",
    "Delivery": "paceline.channel.tensor_packing",
    "Embedding": "paceline.model.embedding",
    "EmbeddingBag": "paceline.model.embedding",
    "EmbeddingOptimizer": "paceline.client.embedding_optimizer",
    "LanguageModel": "paceline.model.lm.recipe",
    "Loader": "paceline.client.loader.loader",
    "LocalCluster": "paceline.launch.local_cluster",
    "ParamClient": "paceline.client.params.client",
    "PeerLost": "paceline.channel.peers",
    "Perplexity": "paceline.model.recipe",
    "Receiver": "paceline.channel.receiver",
    "Recipe": "paceline.model.recipe",
    "Rule": "paceline.tables.sparse.rule",
    "Run": "paceline.launch.run",
    "Sender": "paceline.channel.sender",
    "ShardRestarted": "paceline.client.params.errors",
    "ShardUnreachable": "paceline.client.params.errors",
    "Source": "paceline.data.source",
    "Status": "paceline.launch.status",
    "TableLost": "paceline.client.params.errors",
    "dry_run": "paceline.launch.run",
    "key": "paceline.data.table.keys",
    "submit": "paceline.launch.run",
}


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
