"""Turns a recipe's options into a transformers model that fits the job's tokenizer and rows."""

import inspect
import warnings
from typing import Any, cast

import torch
import transformers

from paceline.base.errors import InputError, PacelineError, suggest
from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.data.text.vocabulary import Vocabulary, load_vocabulary
from paceline.model.device_faults import is_device_fault
from paceline.model.pretrained.options import TransformersOptions, check_sizes

_LOOSE_CONFIG_KEYS = {"attn_implementation", "dtype", "rope_scaling", "rope_theta"}
"""Keys that configurations take without listing them."""
_NO_CODE = {"trust_remote_code": False}
"""Left open, transformers asks at the terminal."""


def create_model(
    auto: Any, options: TransformersOptions, data: DataConfig, head: Json | None = None
) -> torch.nn.Module:
    """With one of transformers' Auto classes. `head` has the settings of a classifier, which may be new."""
    transformers.logging.disable_progress_bar()
    options.check_data(data)
    pretrained = options.pretrained
    try:
        if pretrained:
            config = transformers.AutoConfig.from_pretrained(pretrained, **options.config | _NO_CODE)
            _check_keys(options.config, type(config))
        else:
            config = _new_config(options.config, load_vocabulary(data.tokenizer), data.max_length)
        if (
            any("aux_loss_coef" in key for key in options.config)
            and "output_router_logits" not in options.config
        ):
            config.get_text_config().output_router_logits = True  # Without it, the coefficient does nothing.
        if data.kind == "text":
            check_sizes(data, config.get_text_config().to_dict())
        config.update(head or {})
        model: Any = (
            auto.from_pretrained(
                pretrained, config=config, dtype=torch.float32, ignore_mismatched_sizes=bool(head), **_NO_CODE
            )
            if pretrained
            else auto.from_config(config)
        )
        if options.activation_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
    except Exception as error:  # transformers reports a wrong setting with any type of exception.
        if isinstance(error, PacelineError) or is_device_fault(error):
            raise
        if "trust_remote_code" in str(error):
            raise InputError(
                f"model.pretrained: {pretrained} brings code of its own, which Paceline does not run. "
                "To trust it, load it in the `build` of your own recipe."
            ) from None
        key = "pretrained" if pretrained else "config"
        raise InputError(f"model.{key}: transformers cannot build this model: {str(error)[:600]}") from None
    return cast(torch.nn.Module, model)


def with_lora(model: Any, given: bool | Json, **defaults: Any) -> Any:
    if given is False:
        return model
    import peft

    arguments = {
        "target_modules": "all-linear",
        "lora_alpha": 16,
        **defaults,
        **({} if given is True else given),
    }
    known = inspect.signature(peft.LoraConfig).parameters
    for key in sorted(arguments.keys() - known):
        raise InputError(f"model.lora: unknown key {key!r}. {suggest(key, known)}")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it by itself.
            return peft.get_peft_model(model, peft.LoraConfig(**arguments))
    except (TypeError, ValueError) as error:
        raise InputError(f"model.lora: {str(error)[:600]}") from None


def _new_config(given: Json, vocabulary: Vocabulary, max_length: int) -> Any:
    settings = dict(given)
    model_type = str(settings.pop("model_type"))
    if model_type not in transformers.CONFIG_MAPPING:
        choice = suggest(model_type, transformers.CONFIG_MAPPING.keys())
        raise InputError(f"model.config: unknown model_type {model_type!r}. {choice[:300]}")
    kind: Any = transformers.CONFIG_MAPPING[model_type]
    known = _check_keys(settings, kind)
    defaults = {
        "vocab_size": vocabulary.size,
        "bos_token_id": vocabulary.bos_id,
        "eos_token_id": vocabulary.eos_id,
        "pad_token_id": None,
        kind.attribute_map.get("max_position_embeddings", "max_position_embeddings"): max_length,
    }
    return kind(**{key: value for key, value in defaults.items() if key in known} | settings)


def _check_keys(settings: Json, kind: Any) -> set[str]:
    """transformers keeps an unknown key without a word, so a typo would build another model."""
    known = {*inspect.signature(kind).parameters, *kind.attribute_map, *kind().to_dict(), *_LOOSE_CONFIG_KEYS}
    for key in settings.keys() - known:
        raise InputError(f"model.config: unknown key {key!r} for {kind.model_type}. {suggest(key, known)}")
    return known
