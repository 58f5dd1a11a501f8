"""A small GPT on the bytes of Python's documentation, with Muon for its matrices and AdamW for the rest."""

import argparse
from itertools import islice
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--no-random", action="store_true", help="no shuffling, dropout or augmentation")
args = parser.parse_args()
torch.manual_seed(0)
LENGTH, WIDTH = 64, 64


class Gpt(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        options = {"dropout": dropout, "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, **options) for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False)
        self.head.weight = nn.init.normal_(self.tokens.weight, std=0.05)

    def forward(self, ids):
        states = self.tokens(ids) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        for block in self.blocks:
            states = block(states, mask, is_causal=True)
        return self.head(self.norm(states))


text = torch.tensor(list("".join(topics.values()).encode()))
loader = DataLoader(text.unfold(0, LENGTH + 1, LENGTH), batch_size=4, shuffle=not args.no_random)
model = Gpt(dropout=0.0 if args.no_random else 0.1)
matrices = {each for each in model.blocks.parameters() if each.ndim == 2}
muon = torch.optim.Muon([each for each in model.parameters() if each in matrices], lr=0.02)
adamw = torch.optim.AdamW([each for each in model.parameters() if each not in matrices], lr=0.003)

for number, rows in enumerate(islice(loader, args.steps), 1):
    loss = nn.functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    muon.step()
    adamw.step()
    model.zero_grad()
    if number % 10 == 0:
        print(f"loss {loss.item():.3f}")
