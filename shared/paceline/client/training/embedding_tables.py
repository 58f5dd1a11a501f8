"""The sparse tables of a script's `Embedding` modules. Every worker has its own copy, on its own servers."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch import nn

from paceline.base.errors import InputError
from paceline.base.scratch_folder import scratch_folder
from paceline.model.embedding import TableModule
from paceline.storage.folder import inside, open_folder
from paceline.tables.sparse.gradients import RowGradients

PackedRows = list[bytes] | None


class EmbeddingTables:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        found = dict.fromkeys(
            each for root in modules for each in root.modules() if isinstance(each, TableModule)
        )
        self.pendings = [each.pending for each in found if each.pending]
        self._tables: list[tuple[Any, str]] = list(dict.fromkeys((each.source, each.name) for each in found))

    @property
    def servers(self) -> list[str]:
        return [each.endpoint.member for client, _ in self._tables for each in client._shards.connections]

    @staticmethod
    def check_apart(servers: Sequence[list[str]]) -> None:
        """Given each worker's `servers`."""
        if any(set(servers[0]) & set(each) for each in servers[1:]):
            raise InputError(
                "several workers use the same parameter servers, and each would push the step's gradient. "
                "Start them in the script, with paceline.LocalCluster, so that each worker has its own."
            )

    def take_gradients(self) -> list[PackedRows]:
        taken = (pending.take() for pending in self.pendings)
        return [[array.tobytes() for array in rows] if rows and len(rows.keys) else None for rows in taken]

    def put_gradients(self, shares: Sequence[tuple[list[PackedRows], float]]) -> None:
        """The sum of these, in order, each times its factor."""
        for index, pending in enumerate(self.pendings):
            pending.put([_unpack(packed).times(factor) for each, factor in shares if (packed := each[index])])

    def save(self) -> list[dict[str, bytes]]:
        """The files of each table."""
        saves = []
        for client, name in self._tables:
            with scratch_folder() as folder:
                client.save(folder, name).result()
                saves.append(
                    {
                        str(each.relative_to(folder)): each.read_bytes()
                        for each in folder.rglob("*")
                        if each.is_file()
                    }
                )
        return saves

    def load(self, saves: list[dict[str, bytes]]) -> None:
        for (client, name), files in zip(self._tables, saves, strict=True):
            with scratch_folder() as folder:
                for file, data in files.items():
                    open_folder(str(folder)).write(inside(file), data, durable=False)
                client.load(folder, name).result()


def _unpack(packed: list[bytes]) -> RowGradients:
    keys = np.frombuffer(packed[0], np.uint64).copy()
    values, shows, clicks = (np.frombuffer(each, np.float32).copy() for each in packed[1:])
    return RowGradients(keys, values.reshape(len(keys), -1), shows, clicks)
