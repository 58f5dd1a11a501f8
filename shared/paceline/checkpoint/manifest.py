"""A manifest lists the shards' files of a checkpoint or a save. It is written last, and so commits them."""

from contextlib import suppress
from typing import Self

from paceline.base.digest import digest
from paceline.checkpoint.json_file import DamagedDocument, Document
from paceline.checkpoint.shard_file import DamagedCheckpoint


class BaseManifest(Document):
    checksum: str = ""

    def dump(self) -> bytes:
        return Document.dump(self.model_copy(update={"checksum": self._checksum()}))

    @classmethod
    def load(cls, raw: bytes, where: str, advice: str = "") -> Self:
        with suppress(DamagedDocument):
            if (manifest := super().load(raw, where)).checksum == manifest._checksum():
                return manifest
        raise DamagedCheckpoint(f"{where} does not match its checksum{advice}")

    def _checksum(self) -> str:
        """Defaults are left out, so that a field added later changes no old checksum."""
        return digest(self.model_dump(mode="json", exclude={"checksum"}, exclude_defaults=True))
