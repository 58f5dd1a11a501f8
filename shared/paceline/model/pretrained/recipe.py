"""The base of the recipes on transformers' classes: their optimizer, LoRA, and the model's folder."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from paceline.base.digest import digest
from paceline.checkpoint.weights_file import WEIGHTS_FILE
from paceline.data.text.vocabulary import Vocabulary, load_vocabulary
from paceline.model.pretrained import export
from paceline.model.recipe import ReadTensors, Recipe
from paceline.storage.model_files import read_model_file

_ADAPTER = "adapter"


class TransformersRecipe(Recipe):
    @cached_property
    def vocabulary(self) -> Vocabulary:
        """The job's tokenizer, with `encode(text)`, `decode(ids)` and `save(folder)`."""
        return load_vocabulary(self.data.tokenizer)

    def default_optimizer(self) -> dict[str, Any]:
        lr, decay = (5e-5, 0.01) if self.options.get("pretrained") else (1e-3, 0.1)
        lr = 2e-4 if self._has_lora else lr
        return {"name": "adamw", "lr": lr, "weight_decay": decay, "warmup_steps": 20, "clip_norm": 1.0}

    def optimizer_overrides(self, name: str, parameter: torch.nn.Parameter) -> dict[str, Any]:
        return {"weight_decay": 0.0} if parameter.ndim < 2 else {}

    def export(self, model: Any, folder: Path) -> None:
        model = self._exported(model)
        export.write_settings(model.get_base_model() if self._has_lora else model, folder)
        if self._has_lora:
            model.save_pretrained(folder / _ADAPTER, save_embedding_layers=False)
        for each in (folder, folder / _ADAPTER)[: 1 + self._has_lora] if self.data.kind == "text" else ():
            export.write_tokenizer(model.config, self.vocabulary, each)

    @property
    def _has_lora(self) -> bool:
        return self.options.get("lora", False) is not False

    def _exported(self, model: Any) -> Any:
        """The part of the model that its folder holds."""
        return model

    def _inputs(self) -> dict[str, str]:
        inputs = {"the tokenizer": self.vocabulary.digest} if self.data.kind == "text" else {}
        if isinstance(pretrained := self.options.get("pretrained"), str):
            inputs["the config.json of model.pretrained"] = digest(read_model_file(pretrained, "config.json"))
        return inputs

    def _convert_weights(self, model: torch.nn.Module) -> bytes | None:
        part = self._exported(model)
        if self._has_lora:
            return export.saved_weights(export.merged(part))
        return export.convert_weights(model) if part is model else export.saved_weights(part)

    def _load_weights(self, model: torch.nn.Module, read: ReadTensors) -> None:
        part, tensors = self._exported(model), read(WEIGHTS_FILE)
        if not self._has_lora:
            return export.load_weights(part, tensors)
        import peft

        peft.set_peft_model_state_dict(part, read(f"{_ADAPTER}/adapter_model.safetensors"))
        for name, buffer in part.get_base_model().named_buffers():
            buffer.copy_(tensors.get(name, buffer))
        return None
