"""The `[data]` keys that only images have."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from paceline.base.user_code import names_code
from paceline.config.section import Section


class ImageKeys(Section):
    """How pictures become rows."""

    crop_size: Annotated[int, Field(gt=0, le=4096)] = 64
    load_size: PositiveInt | None = None
    """What the short side is resized to. Defaults to one and a half times `crop_size`."""
    crop: Literal["random", "center", "whole"] = "random"
    flip: bool = True
    """Only the training split is ever cropped at random or flipped."""
    augment: Literal[False] | None = None
    """False treats the training split as the others."""
    transform: str | None = None
    """A function of the user's, as "my_file.py:my_transform"."""
    channels: Literal[1, 3] = 3
    classes: Annotated[list[str], Field(min_length=1)] | None = None
    """The classes to read, in the order of their labels. Defaults to those of the training data, sorted."""
    balance_classes: bool = False
    image_column: str | NonNegativeInt | None = None
    """In a table or a shard, what holds each picture or its file's name."""
    labels: Literal[False] | None = None
    """False says that the pictures have no classes, whatever their folders and tables suggest."""

    @property
    def short_side(self) -> int:
        return self.load_size or self.crop_size * 3 // 2

    @model_validator(mode="after")
    def _check_image_keys(self) -> Self:
        if self.crop_size > self.short_side:
            raise ValueError(
                f"crop_size ({self.crop_size}) does not fit in load_size ({self.load_size}); lower crop_size"
            )
        if self.transform is not None and not names_code(self.transform):
            raise ValueError('transform names a function, as "my_file.py:my_transform"')
        if self.classes and len(set(self.classes)) < len(self.classes):
            raise ValueError("classes names a class twice")
        return self
