"""The `classify` recipe: one class for each text, pair of texts or picture, on transformers' own classes."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn import functional

from paceline.base.digest import digest
from paceline.base.values import Json
from paceline.config.data_defaults import PREPROCESSOR, read_preprocessor
from paceline.model.pretrained.build import create_model, with_lora
from paceline.model.pretrained.export import takes_token_types
from paceline.model.pretrained.options import ClassifierOptions
from paceline.model.pretrained.recipe import TransformersRecipe
from paceline.model.recipe import F1, Batch


class Classifier(TransformersRecipe):
    def build(self) -> nn.Module:
        options = ClassifierOptions.of(self.options)
        options.check_data(self.data)
        head = {
            "id2label": dict(enumerate(self.class_names())),
            "label2id": {name: label for label, name in enumerate(self.class_names())},
            "problem_type": "single_label_classification",
        }
        if self.data.kind == "text":
            head["pad_token_id"] = self.vocabulary.pad_id
            model = create_model(transformers.AutoModelForSequenceClassification, options, self.data, head)
            adapted: nn.Module = with_lora(model, options.lora, task_type="SEQ_CLS")
        else:
            model = create_model(transformers.AutoModelForImageClassification, options, self.data, head)
            adapted = with_lora(model, options.lora, modules_to_save=["classifier"])
        return adapted.train()

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        logits, labels = self._logits(model, batch), batch["labels"]
        self.log(accuracy=(logits.argmax(1) == labels).float().mean())
        return functional.cross_entropy(logits, labels)

    def evaluate(self, model: nn.Module, batch: Batch) -> dict[str, torch.Tensor | F1]:
        logits, labels = self._logits(model, batch), batch["labels"]
        return {
            "loss": functional.cross_entropy(logits, labels),
            "accuracy": (logits.argmax(1) == labels).double().mean(),
            "f1": F1(logits.argmax(1), labels),
        }

    def predict(self, model: nn.Module, batch: Batch) -> list[str]:
        return [self.class_names()[label] for label in self._logits(model, batch).argmax(1).tolist()]

    def export(self, model: Any, folder: Path) -> None:
        super().export(model, folder)
        if self._preprocessor:
            (folder / PREPROCESSOR).write_text(json.dumps(self._preprocessor, indent=2), encoding="utf-8")

    def _inputs(self) -> dict[str, str]:
        return super()._inputs() | {"the list of classes": digest(self.class_names())}

    @cached_property
    def _preprocessor(self) -> Json:
        pretrained = self.options.get("pretrained")
        return read_preprocessor(pretrained) if pretrained and self.data.kind == "image" else {}

    def _logits(self, model: Any, batch: Batch) -> torch.Tensor:
        if "images" in batch:
            inputs = {"pixel_values": self._normalized(batch["images"])}
        else:
            names = ["input_ids", "attention_mask", *["token_type_ids"] * takes_token_types(model.config)]
            inputs = {name: batch[name] for name in names if name in batch}
        logits: torch.Tensor = model(**inputs).logits
        return logits.float()

    def _normalized(self, images: torch.Tensor) -> torch.Tensor:
        """From [-1, 1] to what the pretrained model has seen."""
        settings = (
            self._preprocessor
            if self._preprocessor.get("do_normalize", True)
            else {"image_mean": 0, "image_std": 1}
        )
        mean, std = (
            images.new_tensor(settings.get(key, 0.5)).view(-1, 1, 1) for key in ("image_mean", "image_std")
        )
        return ((images + 1) / 2 - mean) / std
