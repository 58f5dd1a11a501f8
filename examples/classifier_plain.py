"""Tells bars of four directions apart, in small noisy pictures."""

import argparse
import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--lr", type=float, default=0.03)
parser.add_argument("--no-random", action="store_true", help="no shuffling, dropout or augmentation")
args = parser.parse_args()
torch.manual_seed(0)


class Bars(Dataset):
    def __init__(self, count, augment):
        line = torch.zeros(16, 16).index_fill(0, torch.tensor(8), 1)
        bars = torch.stack([line, line.T, torch.eye(16), torch.eye(16).flip(0)])
        self.labels = torch.randint(4, (count,))
        self.pictures = (bars[self.labels] + 0.3 * torch.randn(count, 16, 16))[:, None]
        self.augment = augment

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        picture = self.pictures[index]
        if self.augment:
            picture = picture.roll((random.randint(-2, 2), random.randint(-2, 2)), (1, 2))
            picture = picture * np.random.uniform(0.8, 1.2) + 0.1 * torch.randn_like(picture)
        return picture, self.labels[index]


@torch.no_grad()
def accuracy(model, data):
    right = model.eval()(data.pictures).argmax(1) == data.labels
    model.train()
    return right.float().mean().item()


is_random = not args.no_random
loader = DataLoader(Bars(1000, is_random), args.batch_size, shuffle=is_random, num_workers=1)
held_out = Bars(200, augment=False)
model = nn.Sequential(
    *(nn.Conv2d(1, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.GELU(), nn.AvgPool2d(2)),
    *(nn.Conv2d(16, 32, 3, padding=1), nn.GELU(), nn.MaxPool2d(8)),
    *(nn.Flatten(), nn.Dropout(0.1 * is_random), nn.Linear(32, 4)),
)
optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)

for _ in range(args.epochs):
    for pictures, labels in loader:
        loss = nn.functional.cross_entropy(model(pictures), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    scheduler.step()
    print(f"accuracy {accuracy(model, held_out):.3f}")
