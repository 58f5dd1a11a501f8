"""DPO with LoRA: a Llama learns to prefer right sums. Without its adapter, it is its own reference."""

import argparse

import peft
import torch
import transformers
from torch.nn.functional import cross_entropy, logsigmoid
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--beta", type=float, default=0.5)
parser.add_argument("--no-random", action="store_true", help="no shuffling, dropout or augmentation")
args = parser.parse_args()
torch.manual_seed(0)
ANSWER = 2


def ids(first, second, answer):
    return list(f"{first:02}+{second:02}={answer:02}".encode())


def log_likelihood(rows):
    logits = model(rows).logits[:, -ANSWER - 1 : -1]
    return -cross_entropy(logits.transpose(1, 2), rows[:, -ANSWER:], reduction="none").sum(1)


numbers = torch.randint(1, 20, (320, 3)).tolist()
pairs = torch.tensor([[ids(a, b, a + b), ids(a, b, a + b + error)] for a, b, error in numbers])
loader = DataLoader(pairs, batch_size=8, shuffle=not args.no_random)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, **sizes))
lora = peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.0 if args.no_random else 0.1)
model = peft.get_peft_model(base, lora)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)

for _ in range(args.epochs):
    for batch in loader:
        rows = batch.flatten(0, 1)
        with torch.no_grad(), model.disable_adapter():
            reference = log_likelihood(rows)
        chosen, rejected = (log_likelihood(rows) - reference).view(-1, 2).T
        loss = -logsigmoid(args.beta * (chosen - rejected)).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"loss {loss.item():.3f}")
