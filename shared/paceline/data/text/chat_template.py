"""Renders a conversation with a tokenizer's chat template, as transformers does."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.data.text.vocabulary import Vocabulary

_FIXED_DATE = datetime(2025, 1, 1)  # Some templates print the date, and rows must not depend on it.


class RenderError(Exception):
    """The template cannot render this conversation, or not all of it."""


class ChatTemplate:
    def __init__(self, vocabulary: Vocabulary) -> None:
        if not vocabulary.chat_template:
            raise InputError(
                f"the tokenizer {vocabulary.name} has no chat template, which messages_column needs; use an "
                "instruction-tuned model's, or prompt_column and completion_column"
            )
        self._default = _compile(vocabulary, vocabulary.chat_template)
        for_tools = vocabulary.templates.get("tool_use")
        self._for_tools = _compile(vocabulary, for_tools) if for_tools else self._default

    def render(self, variables: Json, messages: list[Json], prompt: bool = False) -> str:
        """With `prompt`, it ends where the next answer starts."""
        template = self._for_tools if variables.get("tools") else self._default
        try:
            return str(template.render(variables, messages=messages, add_generation_prompt=prompt))
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise RenderError(f"the chat template refuses it: {error}") from None


def _compile(vocabulary: Vocabulary, template: str) -> Any:
    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(
        vocabulary.special_tokens,
        raise_exception=raise_exception,
        strftime_now=_FIXED_DATE.strftime,
        tools=None,
        documents=None,
    )
    # The generation tag is transformers' own and renders nothing. An `if` keeps its effect on white space.
    template = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", template)
    template = re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", template)
    try:
        compiled = environment.from_string(template)
    except TemplateError as error:
        raise InputError(f"the chat template of {vocabulary.name} is not valid: {error}") from None
    compiled.globals = dict(compiled.globals)  # Each rendering copies them, which is slow for a ChainMap.
    return compiled
