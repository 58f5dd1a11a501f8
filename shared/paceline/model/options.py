"""The keys of `[model]` that a built-in recipe takes. It needs no torch."""

from typing import Self

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.section import Section


class RecipeOptions(Section):
    @classmethod
    def of(cls, options: Json) -> Self:
        try:
            return cls.parse(options)
        except InputError as error:
            raise InputError(f"model: {error}") from None
