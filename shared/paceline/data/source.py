"""`paceline.Source`: records from code of your own, shuffled, shared out and resumed like any file's."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from paceline.data.records import Bad


class Source:
    """Subclass it, and name the class as `path = "my_file.py:MySource"`.

    Define `__len__` and `__getitem__` if any record can be reached directly. Otherwise define `read`, and
    `parts` if there are several streams. A record is a dict by column, or for text simply a string.

    Each process that reads makes an instance, and may read a record more than once. So the methods must give
    the same results, in the same order, wherever and whenever they are called. Open things in `__init__`.
    """

    def __init__(self, options: Mapping[str, Any] | None = None, split: str = "train") -> None:
        self.options = dict(options or {})
        """The job's `source_options`."""
        self.split = split
        """Which split's key named this class: "train" (for `path`), "validation" or "test"."""

    def parts(self) -> Sequence[str]:
        """The names of the streams, such as files or partitions. They are shuffled and read side by side."""
        return ["all"]

    def read(self, part: str) -> Iterable[Any]:
        """The records of one part, from its start. Resuming rereads the parts that were open."""
        raise NotImplementedError

    def poll(self, position: Any, most: int) -> Iterable[tuple[Any, ...]]:
        """For `data.follow`: up to `most` of the records after `position`, which at first is None.

        Give each as `(position, record)` or `(position, record, time)`, with the position after it in values
        that JSON has, and its Unix time. Return when there are no more for now.
        """
        raise NotImplementedError("data.follow needs a method named poll")

    @staticmethod
    def bad(reason: str) -> object:
        """Give this in place of a record that is bad. An exception stops the job."""
        return Bad(reason)
