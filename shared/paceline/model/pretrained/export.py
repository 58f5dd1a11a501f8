"""A model's folder, as transformers and the tools that read its files expect it."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from paceline.base.errors import JobError
from paceline.base.scratch_folder import scratch_folder
from paceline.checkpoint.weights_file import WEIGHTS_FILE
from paceline.data.text.vocabulary import Vocabulary
from paceline.tables.dense.arithmetic import on_one_thread

_PROBE = "It's 12345.67,  DON'T!\n\n\tcafe\u0301 na\u00efve \uff21 \u4e16\u754c x_y=f(z); \U0001f600"
_TOKENIZER_CLASS = """from transformers import PreTrainedTokenizerFast


class PlainTokenizer(PreTrainedTokenizerFast):
    pass
"""


def write_settings(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = model.dtype
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def write_tokenizer(config: Any, vocabulary: Vocabulary, folder: Path) -> None:
    inputs = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
    vocabulary.save(folder, **inputs if takes_token_types(config) else {})
    if not _loads_rightly(vocabulary, folder):
        _insist_on_plain_tokenizer(folder)
        if not _loads_rightly(vocabulary, folder):
            raise JobError(
                f"transformers {transformers.__version__} would give this {config.model_type} model a "
                f"tokenizer with other ids than {vocabulary.name}, so it is not exported"
            )


def takes_token_types(config: Any) -> bool:
    return getattr(config, "type_vocab_size", 0) > 1


def convert_weights(model: torch.nn.Module) -> bytes | None:
    """Some architectures are saved under other names than in memory, or with their experts apart."""
    if not isinstance(model, transformers.PreTrainedModel):
        return None
    state = model.state_dict()
    forms = {name: torch.empty_like(tensor, device="meta") for name, tensor in state.items()}
    saved = revert_weight_conversion(model, dict(forms))
    if {name: each.shape for name, each in saved.items()} == {
        name: each.shape for name, each in forms.items()
    }:
        return None
    return saved_weights(model)


def merged(model: Any) -> Any:
    """A copy of a peft model, with its adapters added in. The bits of that depend on the threads."""
    with on_one_thread():
        return copy.deepcopy(model).merge_and_unload()


def saved_weights(model: Any) -> bytes:
    state = model.state_dict()
    # The tensors may be views of one buffer, which `save_pretrained` would take for ties.
    copies = {(each.data_ptr(), each.shape): each.to("cpu", copy=True) for each in state.values()}
    with scratch_folder() as folder:
        state = {name: copies[each.data_ptr(), each.shape] for name, each in state.items()}
        model.save_pretrained(folder, state_dict=state, max_shard_size=2**62)
        return (folder / WEIGHTS_FILE).read_bytes()


def load_weights(model: Any, tensors: dict[str, torch.Tensor]) -> None:
    if isinstance(model, transformers.PreTrainedModel) and tensors.keys() != model.state_dict().keys():
        kind: Any = type(model)
        loaded, report = kind.from_pretrained(
            None, config=model.config, state_dict=tensors, dtype=model.dtype, output_loading_info=True
        )
        if odd := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
            raise RuntimeError(f"only one of them has {odd[0]}")
        tensors = loaded.state_dict()
    model.load_state_dict(tensors)


def _loads_rightly(vocabulary: Vocabulary, folder: Path) -> bool:
    try:
        loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:  # A model's own class may fail in any way on another's vocabulary.
        return False
    return bool(loaded.encode(_PROBE, add_special_tokens=False) == vocabulary.encode(_PROBE))


def _insist_on_plain_tokenizer(folder: Path) -> None:
    """Beside some kinds of model, such as qwen2, AutoTokenizer takes the model's class whatever is saved.

    It takes the saved one if the folder also offers a class of its own, which it runs only when trusted.
    """
    path = folder / "tokenizer_config.json"
    offer = {"auto_map": {"AutoTokenizer": [None, "plain_tokenizer.PlainTokenizer"]}}
    path.write_text(json.dumps(json.loads(path.read_bytes()) | offer, indent=2), encoding="utf-8")
    (folder / "plain_tokenizer.py").write_text(_TOKENIZER_CLASS, encoding="utf-8")
