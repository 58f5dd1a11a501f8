"""The candidate item attends over the items of the user's history."""

import torch
from torch import nn

import paceline


class History(paceline.Recipe):
    def build(self):
        items = paceline.Embedding(self.tables, "items")
        head = nn.Sequential(nn.Linear(2 * items.embedding_dim, 32), nn.ReLU(), nn.Linear(32, 1))
        return nn.ModuleDict({"table": items, "head": head})

    def logits(self, model, batch):
        item, history = model.table(batch["keys"][:, 0]), model.table(batch["history"])
        mask = batch["history_mask"]
        attention = (history @ item[:, :, None])[..., 0].masked_fill(mask == 0, -1e4).softmax(1) * mask
        interest = (attention[..., None] * history).sum(1)
        return (item * interest).sum(1) + model.head(torch.cat([item, interest], 1))[:, 0]

    def loss(self, model, batch):
        return nn.functional.binary_cross_entropy_with_logits(self.logits(model, batch), batch["labels"])

    def evaluate(self, model, batch):
        by_user = paceline.Auc(self.logits(model, batch), batch["labels"], groups=batch["user"])
        return {"loss": self.loss(model, batch), "user_auc": by_user}

    def predict(self, model, batch):
        return self.logits(model, batch).sigmoid()
