"""Files within zip and tar archives. One is named ARCHIVE::/MEMBER, so an archive is like a folder."""

import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, BinaryIO

from paceline.base.errors import InputError, PacelineError
from paceline.storage.seekable import SeekableFile

_DAMAGE_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, OSError, RuntimeError, KeyError)


class Archive:
    def __init__(self, name: str, open_whole: Callable[[], BinaryIO]) -> None:
        self._name, self._open_whole = name, open_whole
        self._zip: zipfile.ZipFile | None = None
        self._headers: dict[str, tarfile.TarInfo] = {}
        with _explain_damage(name), open_whole() as stream:
            if stream.read(2) == b"PK":
                self._zip = zipfile.ZipFile(open_whole())
                self.sizes = {
                    each.filename: each.file_size for each in self._zip.infolist() if not each.is_dir()
                }
                return
            stream.seek(0)
            with tarfile.open(fileobj=stream, tarinfo=StrictHeader) as tar:
                self._headers = {each.name.removeprefix("./"): each for each in tar if each.isfile()}
            self.sizes = {member: header.size for member, header in self._headers.items()}

    def open(self, member: str) -> "ArchiveMember":
        with _explain_damage(self._name):
            if self._zip:
                return ArchiveMember(self._name, self._zip.open(member), self.sizes[member])
            tar = tarfile.open(fileobj=self._open_whole())  # noqa: SIM115
            stream = tar.extractfile(self._headers[member])
            assert stream
            return ArchiveMember(self._name, stream, self.sizes[member])


class ArchiveMember(SeekableFile):
    def __init__(self, archive: str, stream: IO[bytes], size: int) -> None:
        super().__init__(archive, size)
        self._stream = stream

    def read(self, count: int = -1) -> bytes:
        with _explain_damage(self._name):
            if self._stream.tell() != self._position:
                self._stream.seek(self._position)
            data = self._stream.read(count)
        self._position += len(data)
        return data


class StrictHeader(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the end of its archive."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> "StrictHeader":
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from None


@contextmanager
def _explain_damage(archive: str) -> Iterator[None]:
    try:
        yield
    except PacelineError:
        raise
    except _DAMAGE_ERRORS as error:
        raise InputError(f"{archive} is cut short, damaged, locked or no archive: {error}") from None
