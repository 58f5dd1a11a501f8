"""The `lm` recipe's options, and whether its model suits the job's rows and tokenizer.

It needs neither torch nor transformers, so the launcher refuses in a moment what a trainer would refuse.
"""

import json
from typing import Self

from pydantic import Field, model_validator

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.data.vocabulary import Vocabulary, load_vocabulary, read_model_file
from paceline.model.options import RecipeOptions

_POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "context_length")
"""What one kind of model or another calls its number of positions."""


class LanguageModelOptions(RecipeOptions):
    pretrained: str | None = None
    config: Json = Field(default_factory=dict)
    """A new model's configuration, or changes to a pretrained one's."""
    activation_checkpointing: bool = False

    @model_validator(mode="after")
    def _check_origin(self) -> Self:
        if not self.pretrained and "model_type" not in self.config:
            raise ValueError(
                'set pretrained = "distilbert/distilgpt2", or config = { model_type = "llama", … }'
            )
        return self


def check_language_model(options: LanguageModelOptions, data: DataConfig) -> None:
    """As far as files tell. What they leave to transformers' defaults is checked as the model is built."""
    if data.kind != "text":
        raise InputError(f'the lm recipe needs data.kind = "text", not "{data.kind}"')
    stored = _stored_config(options.pretrained) if options.pretrained else {}
    if options.pretrained:
        _check_tokenizer(options.pretrained, load_vocabulary(data.tokenizer))
    check_sizes(data, options.config, stored.get("text_config") or stored)


def check_sizes(data: DataConfig, *configs: Json) -> None:
    """The first of the configurations that has a size decides it."""
    ids, size = _find(configs, "vocab_size"), load_vocabulary(data.tokenizer).size
    if 0 < ids < size:
        raise InputError(
            f"the tokenizer has {size:,} ids and the model only {ids:,}; "
            "change data.tokenizer or model.config.vocab_size"
        )
    if 0 < (longest := _find(configs, *_POSITION_KEYS)) < data.max_length:
        raise InputError(
            f"data.max_length is {data.max_length}, but the model has only {longest} positions; "
            f"set data.max_length = {longest} or less"
        )


def _find(configs: tuple[Json, ...], *keys: str) -> int:
    sizes = (config.get(key) for config in configs for key in keys)
    return next((size for size in sizes if isinstance(size, int)), 0)


def _stored_config(pretrained: str) -> Json:
    if not (text := read_model_file(pretrained, "config.json")):
        raise InputError(
            f"model.pretrained: cannot find {pretrained!r}: it is no folder with a config.json, and the hub "
            'has no such model or cannot be reached. Name one such as "distilbert/distilgpt2".'
        )
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise InputError(f"model.pretrained: the config.json of {pretrained} is damaged: {error}") from None


def _check_tokenizer(pretrained: str, ours: Vocabulary) -> None:
    """Added tokens may differ, as between a base model and its chat version; the others keep their ids."""
    if ours.name == pretrained or not read_model_file(pretrained, "tokenizer.json"):
        return
    own = load_vocabulary(pretrained).tokenizer
    added, ids = own.get_added_tokens_decoder(), ours.tokenizer.get_vocab()
    if any(ids.get(token) != id_ for token, id_ in own.get_vocab().items() if id_ not in added):
        raise InputError(
            f"data.tokenizer is {ours.name!r}, whose ids mean other tokens to {pretrained}. "
            f"Remove data.tokenizer, or set data.tokenizer = {json.dumps(pretrained)}."
        )
