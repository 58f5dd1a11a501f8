"""A user's `Source` that names its own positions. They are kept beside the count of its records."""

from typing import Any

from paceline.base.errors import InputError
from paceline.data.base_kind import Kind
from paceline.data.dict_records import block_of, stand_in_file
from paceline.data.formats.base import Query
from paceline.data.formats.user_source import poll_user_source
from paceline.data.stream.base import Polled


class PolledSource:
    poll_seconds = 0.05

    def __init__(self, kind: Kind, query: Query) -> None:
        self._kind, self._query, self._file = kind, query, stand_in_file(str(query.source.path), query)

    def start(self) -> list[Any]:
        return [None, 0]

    def poll(self, position: list[Any], most: int) -> Polled | None:
        own, count = position
        if not (given := poll_user_source(self._query, own, most)):
            return None
        if not all(isinstance(each, list) and len(each) in (2, 3) for each in given):
            raise InputError(f"{self._file.path}: poll should give (position, record) for each record")
        block = block_of(self._kind, self._query, self._file, [each[1] for each in given], count + 1)
        own, _, time = [*given[-1], None][:3]
        return Polled(self._file, block, len(given), [own, count + len(given)], time)

    def close(self) -> None:
        pass
