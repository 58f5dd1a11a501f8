"""Text from a language model, in the form of its training data. transformers keeps the cache."""

from typing import Any

import torch

from paceline.config.data import DataConfig
from paceline.data.text.pairs import format_prompt
from paceline.data.text.vocabulary import Vocabulary

_FIRST_QUESTION = "What can you do?"


class Sampler:
    def __init__(self, model: Any, vocabulary: Vocabulary, data: DataConfig, temperature: float) -> None:
        self._model, self._vocabulary, self._data = model, vocabulary, data
        self._start = [] if vocabulary.bos_id is None else [vocabulary.bos_id]
        own_ends = model.generation_config.eos_token_id
        self._ends = [vocabulary.eos_id, *([own_ends] if isinstance(own_ends, int) else own_ends or [])]
        # A pretrained model brings settings of its own, and may have more ids than its tokenizer.
        drawn = {"do_sample": True, "temperature": float(temperature), "top_k": 0, "top_p": 1.0}
        self._settings = {
            **(drawn if temperature else {"do_sample": False}),
            "num_beams": 1,
            "repetition_penalty": 1.0,
            "use_cache": True,
            "eos_token_id": self._ends,
            "pad_token_id": vocabulary.pad_id,
            "suppress_tokens": [*range(vocabulary.size, model.config.get_text_config().vocab_size)] or None,
        }
        if getattr(model.config.get_text_config(), "output_router_logits", False):
            self._settings["output_router_logits"] = False

    def sample(self, prompt: str, length: int) -> str:
        sources, vocabulary = self._data.sources("train"), self._vocabulary
        answering = [source for source in sources if source.has_responses]
        if vocabulary.chat_template and any(source.prompt_format is None for source in answering):
            return self._answer(prompt or _FIRST_QUESTION, length)
        if answering:
            encode = vocabulary.encode_marked if answering[0].special_tokens == "ids" else vocabulary.encode
            first = encode(format_prompt(answering[0], prompt, {}))
            return vocabulary.decode(first + self._continue(self._start + first, length))
        first = vocabulary.encode(prompt)
        documents = []
        while length > 0:  # An end of text starts a new document, as in training.
            added = self._continue(self._start + first, length)
            documents.append(vocabulary.decode(first + added))
            first, length = [], length - len(added) - 1
        return "\n\n".join(filter(None, documents))

    def _answer(self, question: str, length: int) -> str:
        from paceline.data.text.chat_labels import Chat

        answer = self._continue(Chat(self._vocabulary).ask(question), length)
        return f"user: {question}\nassistant: {self._vocabulary.decode(answer)}"

    def _continue(self, ids: list[int], length: int) -> list[int]:
        """Up to `length` more ids, less any end of text. A full context starts over from its later half."""
        longest = self._data.max_length
        context, added = ids or [self._vocabulary.eos_id], list[int]()
        while len(added) < length:
            context = context if len(context) < longest else context[-(longest // 2) :]
            more = self._generate(context, min(length - len(added), longest - len(context)))
            if more[-1] in self._ends:
                return added + more[:-1]
            context, added = context + more, added + more
        return added

    def _generate(self, context: list[int], most: int) -> list[int]:
        ids = torch.tensor([context], device=self._model.device)
        result = self._model.generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=most, **self._settings
        )
        return list(result[0, len(context) :].tolist())
