"""What local and remote files share: a position, and a size that must not change while they are read."""

import io

from paceline.base.errors import InputError


class SeekableFile(io.RawIOBase):
    """A subclass adds `read`, which returns less than it is asked for only at the end of the file."""

    def __init__(self, name: str, expected_size: int | None) -> None:
        self._name = name
        self._expected_size = expected_size
        self._position = 0

    def size(self) -> int | None:
        return self._expected_size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            if (size := self.size()) is None:
                raise InputError(f"the server does not tell the size of {self._name}; download it first")
            offset += size
        self._position = offset + (self._position if whence == io.SEEK_CUR else 0)
        return self._position

    def _check_size(self, found: int | None) -> None:
        if found is not None and found != self._expected_size:
            raise InputError(
                f"{self._name} changed while in use: it had {self._expected_size} bytes and now has {found}"
            )
