"""A BERT of transformers, on a Dataset of datasets, learns which sentences hold a number."""

import argparse
import random

import datasets
import torch
import transformers
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--no-random", action="store_true", help="no shuffling, dropout or augmentation")
args = parser.parse_args()
torch.manual_seed(0)
random.seed(0)


def sentence():
    words = random.choices(["the", "red", "fox", "runs", "far", "home"], k=random.randint(2, 6))
    if label := random.randint(0, 1):
        words.insert(random.randrange(len(words)), str(random.randrange(100, 1000)))
    return {"text": " ".join(words), "label": label}


tokenizer = transformers.ByT5Tokenizer()
data = datasets.Dataset.from_list([sentence() for _ in range(700)])
data = data.map(lambda rows: tokenizer(rows["text"]), batched=True, remove_columns="text")
splits, collate = data.train_test_split(60, seed=0), transformers.DataCollatorWithPadding(tokenizer)
loader = DataLoader(splits["train"], batch_size=8, shuffle=not args.no_random, collate_fn=collate)
held_out = DataLoader(splits["test"], batch_size=16, collate_fn=collate)

dropout = 0.0 if args.no_random else 0.1
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
config = transformers.BertConfig(
    vocab_size=len(tokenizer), hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout, **sizes
)
model = transformers.BertForSequenceClassification(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.002)
scheduler = transformers.get_constant_schedule_with_warmup(optimizer, 5)

for _ in range(args.epochs):
    model.train()
    for batch in loader:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        right = [model(**batch).logits.argmax(1) == batch["labels"] for batch in held_out]
    print(f"accuracy {torch.cat(right).float().mean():.3f}")
