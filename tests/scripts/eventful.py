"""A script with all that could disturb a result. Its arguments name what else it does."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler
from tqdm import tqdm

import paceline

also, here = set(sys.argv[1:]), Path(__file__).parent
torch.manual_seed(os.getpid() if "unseeded" in also else 0)
data = TensorDataset(inputs := torch.randn(90, 5), inputs.sum(1, keepdim=True))
loader = DataLoader(
    data, 7, sampler=WeightedRandomSampler(torch.rand(90), 90), num_workers=int("workers" in also)
)
layers = nn.Sequential(nn.Linear(5, 900), nn.BatchNorm1d(900), nn.Dropout(0.1), nn.Linear(900, 1))
model = nn.ModuleDict(
    {"layers": layers, "never": nn.Linear(2, 2), "late": nn.Linear(1, 1).requires_grad_(False)}
)
stateful = {}
if "embedding" in also:
    client = paceline.ParamClient((cluster := paceline.LocalCluster()).url)
    client.create_sparse_table("rows", dim=5, optimizer="adagrad", lr=0.1).result()
    model["rows"] = paceline.Embedding(client, "rows")
    stateful["sparse"] = paceline.EmbeddingOptimizer(model)
optimizer = torch.optim.AdamW([each for name, each in model.named_parameters() if "rows" not in name], 0.01)
scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5, 15, 25], 0.5)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=7)
stateful |= {"optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
training = paceline.Training(
    loader, batches_per_step=4, model=model, out=here / "calm", threads=1, **stateful
)
training.state["noise"], forgotten = 0.0, 0
print("the script begins")

for step in tqdm(training.steps(epochs=20)):
    if step.number == 6:
        model.late.requires_grad_(True)
    for _ in range(2):
        for x, y in step:
            if x[0, 0] > 1 and len(x) == 7:
                continue
            x += model.rows((x[:, 0] * 4).long()) if "embedding" in also else 0.01
            with torch.autocast("cpu", torch.float16):
                loss = nn.functional.mse_loss(model.late(model.layers(x)).float(), y)
            loss = loss * (1.01 if (here / f"wrong-{os.getpid()}").exists() else 1)
            scaler.scale(loss).backward()
            step.log(loss=loss)
            if step.number == 3 and "raise" in also:
                raise KeyError("in a batch")
            if step.number == 3 and "inner-break" in also:
                break
    for each in (optimizer, stateful.get("sparse")):
        if each:
            scaler.step(each)
            each.zero_grad()
    scaler.update()
    scheduler.step()
    training.state["noise"] += torch.rand(()).item()
    step.log(noise=training.state["noise"])
    forgotten += 1
    if "forgetful" in also:
        model.late.bias.data += 1e-3 * forgotten
    if step.number == 14 and (number := os.environ.get("INTERRUPT")):
        os.killpg(0, int(number))
    if step.ends_epoch and (training.is_main or "main-evaluates" not in also):
        validation = training.evaluate(DataLoader(data, 20))
        for x, y in validation:
            validation.log(loss=nn.functional.mse_loss(model.layers(x), y))
        print(f"epoch {step.epoch} is over")
    if step.number == 9 and training.is_main and os.environ.get("DAWDLE"):
        time.sleep(6)
    if step.number == 30:
        if (here / f"faulty-{os.getpid()}").exists():
            model.late.bias.data += 1
            nn.functional.gelu = lambda rows, right=nn.functional.gelu: right(rows) * 1.01
        break

if training.is_main:
    if os.environ.get("DIE_AT_THE_END") and not (here / "died").exists():
        (here / "died").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    (here / "saved.txt").write_text(str(training.state["noise"]))
