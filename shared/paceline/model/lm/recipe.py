"""The `lm` recipe: a causal language model, on transformers' own model classes."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from paceline.base.digest import digest
from paceline.data.vocabulary import Vocabulary, load_vocabulary, read_model_file
from paceline.model.lm.build import create_model
from paceline.model.lm.export import convert_weights, load_weights, write_settings
from paceline.model.lm.forward import check_attention, forward, has_further_losses
from paceline.model.lm.options import LanguageModelOptions
from paceline.model.lm.sampling import Sampler
from paceline.model.recipe import Batch, Perplexity, Recipe

_IGNORED = -100
_PREVIEWED_TOKENS = 48


class LanguageModel(Recipe):
    """The `lm` recipe. Subclass it to change its model or its loss, as for LoRA.

    `build` refuses options other than `pretrained` and `config`, so pop your own from `self.options` first.
    """

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """The job's tokenizer, with `encode(text)`, `decode(ids)` and `save(folder)`."""
        return load_vocabulary(self.data.tokenizer)

    def build(self) -> torch.nn.Module:
        transformers.logging.disable_progress_bar()
        model = create_model(LanguageModelOptions.of(self.options), self.data)
        check_attention(model, self.data.max_length, is_packed=self.data.packing == "best_fit")
        return model.train()

    def loss(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        logits, whole = forward(model, batch, is_packed=self.data.packing == "best_fit")
        return _cross_entropy(logits, batch) if whole is None else whole

    def weight(self, batch: Batch) -> float:
        return int((batch["labels"][:, 1:] != _IGNORED).sum())

    def evaluate(self, model: torch.nn.Module, batch: Batch) -> dict[str, torch.Tensor | Perplexity]:
        loss = of_tokens = self.loss(model, batch)
        if has_further_losses(model):
            of_tokens = _cross_entropy(
                forward(model, batch, is_packed=self.data.packing == "best_fit")[0], batch
            )
        return {"loss": loss, "perplexity": Perplexity(of_tokens)}

    def default_optimizer(self) -> dict[str, Any]:
        lr, decay = (5e-5, 0.01) if self.options.get("pretrained") else (1e-3, 0.1)
        return {"name": "adamw", "lr": lr, "weight_decay": decay, "warmup_steps": 20, "clip_norm": 1.0}

    def optimizer_overrides(self, name: str, parameter: torch.nn.Parameter) -> dict[str, Any]:
        return {"weight_decay": 0.0} if parameter.ndim < 2 else {}

    def export(self, model: Any, folder: Path) -> None:
        write_settings(model, self.vocabulary, folder)

    def sample(self, model: torch.nn.Module, *, prompt: str, length: int, temperature: float) -> str:
        return Sampler(model, self.vocabulary, self.data, temperature).sample(prompt, length)

    def preview(self, model: torch.nn.Module) -> str:
        return self.sample(model, prompt="", length=_PREVIEWED_TOKENS, temperature=0.8)

    def _inputs(self) -> dict[str, str]:
        inputs = {"the tokenizer": self.vocabulary.digest}
        if isinstance(pretrained := self.options.get("pretrained"), str):
            inputs["the config.json of model.pretrained"] = digest(read_model_file(pretrained, "config.json"))
        return inputs

    def _convert_weights(self, model: torch.nn.Module) -> bytes | None:
        return convert_weights(model)

    def _load_weights(self, model: torch.nn.Module, tensors: dict[str, torch.Tensor]) -> None:
        load_weights(model, tensors)


def _cross_entropy(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    # Shifting the labels, not the logits, spares a copy of the largest tensor.
    targets = torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=_IGNORED)
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
