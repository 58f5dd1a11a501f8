"""What a table's row holds. Rows are stored as they lie in memory, so this is also their format."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt

from paceline.base.values import FrozenModel

TableRows = NDArray[Any]
"""A structured array of an accessor's `dtype`."""

HEAD = [("key", "<u8"), ("shows", "<f4"), ("clicks", "<f4"), ("unseen", "<u2"), ("marks", "<u2")]
"""`unseen` counts the shrinks since the row's last push. `marks` are those of `delta_tracking`."""
HEAD_WORDS = 5


class Accessor(FrozenModel):
    """A row's layout, and the rule that updates it."""

    rule: str
    dim: NonNegativeInt
    slots: dict[str, NonNegativeInt] = Field(default_factory=dict)
    """The rule's state, which follows the weights: how many float32 each slot has."""
    is_half: bool = False
    """Whether the weights are float16."""

    @cached_property
    def wide(self) -> "Accessor":
        return Accessor(rule=self.rule, dim=self.dim, slots=self.slots)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The fields `key`, `shows`, `clicks`, `unseen` and `weights`, and one for each slot."""
        state = [(name, "<f4", (size,)) for name, size in self.slots.items()]
        return np.dtype(
            [*HEAD, ("weights", "<f2" if self.is_half else "<f4", (self.dim,)), *state], align=True
        )

    def converted(self, rows: TableRows) -> TableRows:
        """From a layout that differs at most in the weights' dtype."""
        if rows.dtype == self.dtype:
            return rows
        result = np.zeros(len(rows), self.dtype)
        result[:] = rows
        return result


CANDIDATE = Accessor(rule="", dim=0)
"""A key that is counted until its admission."""


SHOW_SCORE = 0.1
"""That of a show with no click."""


def scores(rows: TableRows) -> NDArray[np.float32]:
    """What rows are worth keeping. A click counts 1."""
    result: NDArray[np.float32] = np.float32(SHOW_SCORE) * (rows["shows"] - rows["clicks"]) + rows["clicks"]
    return result
