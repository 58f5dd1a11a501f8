"""The `dpo` recipe: direct preference optimization, against the model as it was at the start."""

import copy
from contextlib import nullcontext
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn import functional

from paceline.model.lm.forward import check_attention, forward, targets_of
from paceline.model.lm.sampling import Sampler
from paceline.model.pretrained.build import create_model, with_lora
from paceline.model.pretrained.options import DpoOptions
from paceline.model.pretrained.recipe import TransformersRecipe
from paceline.model.recipe import Batch


class PolicyAndReference(nn.Module):
    def __init__(self, policy: Any, reference: nn.Module | None) -> None:
        """With no `reference`, that is the policy without its adapters."""
        super().__init__()
        self.policy, self.reference = policy, reference

    def forward(self, batch: Batch) -> torch.Tensor:
        """For each row's two answers, the log of how much likelier the policy finds it than the reference."""
        with torch.no_grad(), nullcontext() if self.reference else self.policy.disable_adapter():
            before = _log_likelihoods(self.reference or self.policy, batch)
        return _log_likelihoods(self.policy, batch) - before


class Dpo(TransformersRecipe):
    def build(self) -> nn.Module:
        options = DpoOptions.of(self.options)
        self._beta = options.beta
        model = create_model(transformers.AutoModelForCausalLM, options, self.data)
        check_attention(model, self.data.max_length, is_packed=False)
        reference = None if self._has_lora else copy.deepcopy(model).requires_grad_(False).eval()
        policy = with_lora(model, options.lora, task_type="CAUSAL_LM").train()
        for module in policy.modules():
            if isinstance(module, nn.Dropout):  # It would pass for a difference from the reference.
                module.p = 0.0
        return PolicyAndReference(policy, reference)

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        figures = self.evaluate(model, batch)
        loss = figures.pop("loss")
        self.log(**figures)
        return loss

    def evaluate(self, model: nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        chosen, rejected = (self._beta * model(batch)).unbind(1)
        return {
            "loss": -functional.logsigmoid(chosen - rejected).mean(),
            "reward_accuracy": (chosen > rejected).float().mean(),
            "reward_margin": (chosen - rejected).mean(),
            "chosen_reward": chosen.mean(),
            "rejected_reward": rejected.mean(),
        }

    def default_optimizer(self) -> dict[str, Any]:
        return super().default_optimizer() | {"lr": 1e-5 if self._has_lora else 1e-6, "weight_decay": 0.0}

    def sample(self, model: Any, *, prompt: str, length: int, temperature: float) -> str:
        return Sampler(model.policy, self.vocabulary, self.data, temperature).sample(prompt, length)

    def _exported(self, model: Any) -> Any:
        return model.policy


def _log_likelihoods(model: nn.Module, batch: Batch) -> torch.Tensor:
    logits, _ = forward(model, {"input_ids": batch["input_ids"].flatten(0, 1)}, is_packed=False)
    targets = targets_of(batch)
    losses = functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    return -losses.view_as(targets).sum(2)
