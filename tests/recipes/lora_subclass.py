"""A subclass of `lm` that brings its own adapters, under an option that `lm` has too."""

import peft

import paceline


class Lora(paceline.LanguageModel):
    def __init__(self, options, data):
        super().__init__(options, data)
        self.lora = self.options.pop("lora", {})

    def build(self):
        return peft.get_peft_model(super().build(), peft.LoraConfig(task_type="CAUSAL_LM", **self.lora))

    def default_optimizer(self):
        return super().default_optimizer() | {"lr": 5e-4}

    def export(self, model, folder):
        model.save_pretrained(folder / "adapter", save_embedding_layers=False)
        self.vocabulary.save(folder / "adapter")
