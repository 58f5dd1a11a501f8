"""The options of `lm`, `dpo` and `classify`, and whether the model suits the job's rows and tokenizer.

It needs neither torch nor transformers, so the launcher refuses in a moment what a trainer would refuse.
"""

import json
from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.data.text.vocabulary import Vocabulary, load_vocabulary
from paceline.model.options import RecipeOptions
from paceline.storage.model_files import read_model_file

_POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "context_length")
"""What one kind of model or another calls its number of positions."""


class TransformersOptions(RecipeOptions):
    pretrained: str | None = None
    config: Json = Field(default_factory=dict)
    """A new model's configuration, or changes to a pretrained one's."""
    activation_checkpointing: bool = False
    lora: bool | Json = False
    """The arguments of peft's `LoraConfig`."""

    def check_data(self, data: DataConfig) -> None:
        """As far as files tell. The rest is checked as the model is built."""
        stored = _stored_config(self.pretrained) if self.pretrained else {}
        if data.kind == "text":
            if self.pretrained:
                _check_tokenizer(self.pretrained, load_vocabulary(data.tokenizer))
            check_sizes(data, self.config, stored.get("text_config") or stored)

    @model_validator(mode="after")
    def _check_origin(self) -> Self:
        if not self.pretrained and "model_type" not in self.config:
            raise ValueError(
                'set pretrained = "distilbert/distilgpt2", or config = { model_type = "llama", … }'
            )
        return self


class LanguageModelOptions(TransformersOptions):
    loss_chunk_tokens: PositiveInt | None = None
    attention: Literal["varlen"] | None = None

    def check_data(self, data: DataConfig) -> None:
        if data.kind != "text":
            raise InputError(f'the lm recipe needs data.kind = "text", not "{data.kind}"')
        if data.label is not None or data.sources("train")[0].chosen_column:
            raise InputError('data with a label is for recipe = "classify", and with two answers for "dpo"')
        if self.attention and not data.is_packed:
            raise InputError('model.attention = "varlen" is for rows of data.packing = "best_fit"')
        super().check_data(data)


class DpoOptions(TransformersOptions):
    beta: PositiveFloat = 0.1

    def check_data(self, data: DataConfig) -> None:
        if data.kind != "text" or not data.sources("train")[0].chosen_column:
            raise InputError("the dpo recipe needs text with data.chosen_column and data.rejected_column")
        super().check_data(data)


class ClassifierOptions(TransformersOptions):
    def check_data(self, data: DataConfig) -> None:
        if data.kind == "table":
            raise InputError('the classify recipe takes text or pictures; for a table, use "ctr" or your own')
        super().check_data(data)


OPTIONS_BY_RECIPE: dict[str, type[TransformersOptions]] = {
    "lm": LanguageModelOptions,
    "dpo": DpoOptions,
    "classify": ClassifierOptions,
}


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
