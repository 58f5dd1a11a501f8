"""A GAN that learns a ring of points. Discriminator and generator take turns."""

import argparse

import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--no-random", action="store_true", help="no shuffling, dropout or augmentation")
args = parser.parse_args()
torch.manual_seed(0)


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.BatchNorm1d(64), nn.SiLU(), nn.Linear(64, outputs))


def noise(count):
    return (
        torch.arange(count * 8.0).view(count, 8).square().sin() if args.no_random else torch.randn(count, 8)
    )


angles = 2 * torch.pi * torch.rand(1280)
loader = DataLoader(torch.stack([angles.cos(), angles.sin()], 1), batch_size=32, shuffle=not args.no_random)
model, critic = network(8, 2), network(2, 1)
model_optimizer = torch.optim.Adam(model.parameters(), 0.002, betas=(0.5, 0.999))
critic_optimizer = torch.optim.Adam(critic.parameters(), 0.002, betas=(0.5, 0.999))


def scores(real):
    return critic(torch.cat([real, model(noise(len(real)))])).chunk(2)


for _ in range(args.epochs):
    for real in loader:
        critic_optimizer.zero_grad()
        of_real, of_fake = scores(real)
        (softplus(-of_real) + softplus(of_fake)).mean().backward()
        critic_optimizer.step()

        model_optimizer.zero_grad()
        loss = softplus(-scores(real)[1]).mean()
        loss.backward()
        model_optimizer.step()

print(f"mean radius {model.eval()(noise(500)).norm(dim=1).mean():.2f}")
