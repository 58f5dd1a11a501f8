"""Loops of other frameworks that note the rows they get. As a script, it is one process of accelerate's."""

import json
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from paceline import Loader


def new_loader(path, **keys):
    return Loader(path, **{"max_length": 8, "packing": "pad", "batch_size": 4, **keys})


def names_in(input_ids):
    return [bytes(id_ for id_ in row if id_ < 256).decode() for row in input_ids.tolist()]


def accelerate_steps(path, state=None, epochs=2):
    """Each step's rows, with the state after it."""
    from accelerate import Accelerator

    accelerator, loader = Accelerator(cpu=True), new_loader(path)
    prepared = accelerator.prepare(DataLoader(loader, batch_size=None))
    if state:
        loader.load_state_dict(state)
    steps = []
    while loader.epoch < epochs and len(steps) < 99:
        steps += [(names_in(batch["input_ids"]), loader.state_dict()) for batch in prepared]
        if torch.distributed.is_initialized():
            break
    return steps


class Noting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    def forward(self, input_ids, labels):
        self.seen.append(names_in(input_ids))
        return {"loss": self.weight.sum()}


if __name__ == "__main__":
    data, out = sys.argv[1:]
    whole = accelerate_steps(data)
    states = [state for _, state in whole]
    torch.distributed.broadcast_object_list(states)
    rests = [[names for names, _ in accelerate_steps(data, state)] for state in states[:-1]]
    Path(out).write_text(json.dumps([[names for names, _ in whole], rests]))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
