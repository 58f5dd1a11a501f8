"""Each row's item should score above the batch's other items."""

import torch
from torch import nn

import paceline


class TwoTowers(paceline.Recipe):
    def build(self):
        items, history = paceline.Embedding(self.tables, "items"), paceline.EmbeddingBag(self.tables, "items")
        user = nn.Sequential(
            nn.Linear(items.embedding_dim, 64), nn.ReLU(), nn.Linear(64, items.embedding_dim)
        )
        return nn.ModuleDict({"table": items, "history": history, "user": user})

    def predict(self, model, batch):
        """The user's vector, to look up in the index."""
        history = model.history(batch["bag_keys"], batch["bag_offsets"][:, 0])
        return history + model.user(history)

    def weight(self, batch):
        return float(batch["weights"].sum())

    def loss(self, model, batch):
        scores = self.predict(model, batch) @ model.table(batch["keys"][:, 0]).T
        own = torch.arange(len(scores), device=scores.device)
        losses = nn.functional.cross_entropy(scores, own, reduction="none")
        return (losses * batch["weights"]).sum() / batch["weights"].sum()
