"""Two encoders learn to match two views of a thing, against the other rows of their batch."""

import argparse

import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset

import paceline

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--no-random", action="store_true", help="no shuffling, dropout or augmentation")
parser.add_argument("--batches-per-step", type=int, default=4)
args = parser.parse_args()
torch.manual_seed(0)


def encoder(inputs):
    return nn.Sequential(
        nn.Dropout(0.0 if args.no_random else 0.1), nn.Linear(inputs, 64), nn.GELU(), nn.Linear(64, 16)
    )


things = torch.randn(1280, 8)
views = TensorDataset((things @ torch.randn(8, 24)).tanh(), (things @ torch.randn(8, 40)).relu())
loader = DataLoader(views, batch_size=32, shuffle=not args.no_random, drop_last=True)
model = nn.ModuleDict({"left": encoder(24), "right": encoder(40)})
log_scale = nn.Parameter(torch.tensor(2.0))
optimizer = torch.optim.AdamW([*model.parameters(), log_scale], lr=0.003)
average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
training = paceline.Training(
    loader, batches_per_step=args.batches_per_step, model=model, optimizer=optimizer, average=average
)

for step in training.steps(epochs=args.epochs):
    for left, right in step:
        logits = log_scale.exp() * normalize(model.left(left)) @ normalize(model.right(right)).T
        pairs = torch.arange(len(logits))
        loss = (cross_entropy(logits, pairs) + cross_entropy(logits.T, pairs)) / 2
        loss.backward()
        step.log(loss=loss)
    optimizer.step()
    optimizer.zero_grad()
    average.update_parameters(model)

best = average.module.eval()
logits = normalize(best.left(views.tensors[0])) @ normalize(best.right(views.tensors[1])).T
print(f"matched {(logits.argmax(1) == torch.arange(len(logits))).float().mean():.1%}")
