"""A local file that holds no descriptor between reads.

A shuffle keeps hundreds of units open at once, and more in a mix, which would pass the usual limit on
open files. Opening for each read also notices at once a file that is cut or replaced while in use.
"""

import os

from paceline.base.errors import InputError
from paceline.storage.seekable import SeekableFile


class LocalFile(SeekableFile):
    def read(self, count: int = -1) -> bytes:
        try:
            descriptor = os.open(self._name, os.O_RDONLY)
            try:
                self._check_size(size := os.fstat(descriptor).st_size)
                data = os.pread(descriptor, size if count < 0 else min(count, size), self._position)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise InputError(f"cannot read {self._name}: {error.strerror}") from None
        self._position += len(data)
        return data
