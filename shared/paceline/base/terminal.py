"""Output for people. A file's name, a record or a model's sample is text, and must not steer the terminal."""

import re
from typing import TextIO

_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)")
"""All but tabs and line ends, and the marks that turn the order of a line around."""


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)


def echo(*values: object, end: str = "\n", file: TextIO | None = None, flush: bool = False) -> None:
    """As `print`, with control characters spelt out."""
    print(printable(" ".join(map(str, values))), end=end, file=file, flush=flush)
