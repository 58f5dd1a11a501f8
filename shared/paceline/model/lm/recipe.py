"""The `lm` recipe: a causal language model, on transformers' own model classes."""

import torch
import transformers

from paceline.data.text.token_cells import NO_LABEL
from paceline.model.lm.chunked_loss import check_chunked_loss, chunked_loss
from paceline.model.lm.forward import check_attention, forward, has_further_losses, targets_of
from paceline.model.lm.sampling import Sampler
from paceline.model.lm.varlen import use_varlen_attention
from paceline.model.pretrained.build import create_model, with_lora
from paceline.model.pretrained.options import LanguageModelOptions
from paceline.model.pretrained.recipe import TransformersRecipe
from paceline.model.recipe import Batch, Perplexity

_PREVIEWED_TOKENS = 48


class LanguageModel(TransformersRecipe):
    """The `lm` recipe. Subclass it to change its model or its loss.

    `build` refuses options that it does not know, so pop your own from `self.options` first.
    """

    def build(self) -> torch.nn.Module:
        options = LanguageModelOptions.of(self.options)
        model = create_model(transformers.AutoModelForCausalLM, options, self.data)
        check_attention(model, self.data.max_length, is_packed=self.data.is_packed)
        if options.attention:
            use_varlen_attention(model, self.data.max_length)
        if options.loss_chunk_tokens:
            check_chunked_loss(model)
        adapted: torch.nn.Module = with_lora(model, options.lora, task_type="CAUSAL_LM")
        return adapted.train()

    def loss(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        if tokens := self.options.get("loss_chunk_tokens"):
            loss: torch.Tensor = chunked_loss(model, batch, int(tokens), is_packed=self.data.is_packed)
            return loss
        logits, whole = forward(model, batch, is_packed=self.data.is_packed)
        return _cross_entropy(logits, batch) if whole is None else whole

    def weight(self, batch: Batch) -> float:
        return int((batch["labels"][:, 1:] != NO_LABEL).sum())

    def evaluate(self, model: torch.nn.Module, batch: Batch) -> dict[str, torch.Tensor | Perplexity]:
        loss = of_tokens = self.loss(model, batch)
        if has_further_losses(model):
            of_tokens = _cross_entropy(forward(model, batch, is_packed=self.data.is_packed)[0], batch)
        return {"loss": loss, "perplexity": Perplexity(of_tokens)}

    def sample(self, model: torch.nn.Module, *, prompt: str, length: int, temperature: float) -> str:
        return Sampler(model, self.vocabulary, self.data, temperature).sample(prompt, length)

    def preview(self, model: torch.nn.Module) -> str:
        return self.sample(model, prompt="", length=_PREVIEWED_TOKENS, temperature=0.8)


def _cross_entropy(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets_of(batch).flatten())
