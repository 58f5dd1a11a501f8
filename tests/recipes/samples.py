"""A tiny pretrained model, and data for each recipe. Nothing needs the hub."""

import json
import random

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.system.harness import WORDS

LLAMA = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
POSITIONS = 64


def write_pretrained(folder, positions=POSITIONS):
    """As on the hub: in bfloat16, with tied weights, spare ids, a chat template and settings for sampling."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<|end|>", "<|start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([" ".join(WORDS)], trainer)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", chat_template=TEMPLATE, model_max_length=positions
    ).save_pretrained(folder)
    sizes = {"vocab_size": 400, "max_position_embeddings": positions, "bos_token_id": None, "eos_token_id": 0}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        **LLAMA, **sizes, tie_word_embeddings=True, initializer_range=0.2
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.generation_config.repetition_penalty = 5.0
    model.save_pretrained(folder)
    return folder


def write_chats(path, count):
    rng = random.Random(0)
    turns = ({"user": rng.choice(WORDS), "assistant": "the fox"} for _ in range(count))
    chats = ([{"role": role, "content": text} for role, text in turn.items()] for turn in turns)
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


def write_pictures(folder, count):
    """Three classes, each with more of one colour."""
    rng = np.random.default_rng(0)
    for number in range(count):
        pixels = rng.integers(128, size=(14, 20, 3), dtype=np.uint8)
        pixels[..., number % 3] += 127
        (folder / str(number % 3)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / str(number % 3) / f"{number}.png")


def write_clicks(path, rows, seed=0):
    """A click is likelier for some users, some items and a low price."""
    rng, lines = random.Random(seed), ["clicked,user,item,tags,price"]
    for _ in range(rows):
        user, item, price = rng.randrange(50), rng.randrange(30), rng.random()
        tags = "|".join(rng.sample("abcdefg", rng.randrange(3)))
        lines.append(f"{user % 3 + item % 4 - price > 2:d},{user},{item},{tags},{price}")
    path.write_text("\n".join(lines) + "\n")


def write_preferences(path, count, as_messages=False):
    rng = random.Random(0)
    records = [
        {"prompt": rng.choice(WORDS), "chosen": "the fox", "rejected": "a lazy dog"} for _ in range(count)
    ]
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    if as_messages:
        records = [{key: [{"role": roles[key], "content": each[key]}] for key in roles} for each in records]
    path.write_text("".join(json.dumps(each) + "\n" for each in records))


def write_reviews(path, count):
    """Returns the labels. Each class has words of its own."""
    rng, words = random.Random(0), {"good": WORDS[:4], "bad": WORDS[4:8], "so-so": WORDS[8:]}
    labels = rng.choices(list(words), k=count)
    rows = (f"{' '.join(rng.choices(words[label], k=rng.randint(2, 6)))},{label}\n" for label in labels)
    path.write_text("text,label\n" + "".join(rows))
    return labels


def write_encoder(folder):
    """A BERT with no head."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    transformers.BertTokenizer({token: at for at, token in enumerate(tokens)}).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {key: value for key, value in LLAMA.items() if key != "model_type"}
    config = transformers.BertConfig(**sizes, vocab_size=len(tokens), initializer_range=0.5)
    transformers.BertModel(config).save_pretrained(folder)
    return folder


def write_vision_model(folder):
    """A ResNet with 5 classes, and a size and a normalization of its own."""
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], num_labels=5)
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    settings = {"image_processor_type": "ConvNextImageProcessor", "size": 16, "crop_pct": 0.8, "resample": 2}
    normalization = {"image_mean": [0.48, 0.45, 0.4], "image_std": [0.23, 0.22, 0.21]}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings | normalization))
    return folder


def write_views(path, rows):
    """A user clicks the items of one of four kinds, of which the history is made too."""
    rng, lines = random.Random(0), ["time,user,item,history,clicked"]
    for row in range(rows):
        user, item = rng.randrange(20), rng.randrange(24)
        history = "|".join(str(4 * rng.randrange(6) + user % 4) for _ in range(rng.randrange(1, 6)))
        lines.append(f"2024-0{2 + (row >= 0.9 * rows)}-10,u{user},{item},{history},{item % 4 == user % 4:d}")
    path.write_text("\n".join(lines) + "\n")
