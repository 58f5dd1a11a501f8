"""The new lines in a folder of logs, for a node to print or to send to its head."""

import asyncio
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from paceline.base.terminal import echo

OWN_LOG = "launcher.log"
_PAUSE_SECONDS = 0.5
_MOST_BYTES = 1 << 20


class LogTailer:
    """It starts at the files' present ends, and skips the launcher's own log, which is shown anyway."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets = {path: path.stat().st_size for path in folder.glob("*.log")}

    def read(self) -> Iterator[tuple[str, bytes]]:
        for path in self._folder.glob("*.log"):
            if path.name == OWN_LOG or "." in path.stem:  # The others have come from other nodes.
                continue
            with path.open("rb") as file:
                start = file.seek(self._offsets.get(path, 0))
                data = file.read(_MOST_BYTES)
            if whole := data[: data.rfind(b"\n") + 1] or (data if len(data) == _MOST_BYTES else b""):
                self._offsets[path] = start + len(whole)
                yield path.stem, whole

    async def echo(self) -> NoReturn:
        """To standard output, where a scheduler collects them."""
        try:
            while True:
                await asyncio.sleep(_PAUSE_SECONDS)
                self._print()
        finally:
            self._print()

    def _print(self) -> None:
        for _, text in self.read():
            echo(text.decode(errors="replace"), end="", flush=True)
