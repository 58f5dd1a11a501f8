"""Whole sparse tables in this process's memory, for inference."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from paceline.tables.sparse.keys import Floats, Keys, partitions_of
from paceline.tables.sparse.row_changes import RowChanges
from paceline.wire.row_layout import Accessor

if TYPE_CHECKING:
    from paceline.tables.sparse.store import RowStore


class ServedTables:
    def __init__(self, load: Callable[[str], tuple[Keys, Floats]]) -> None:
        """Each table is loaded on first use."""
        self._load = load
        self._stores: dict[str, RowStore] = {}

    def read(self, name: str, keys: Keys, training: bool, out: Floats) -> None:
        self.store(name).read(keys, out)

    def apply(self, name: str, changes: RowChanges) -> None:
        store, gone = self.store(name), changes.deleted
        if len(changes.replaced):
            gone = np.r_[gone, store.rows["key"][np.isin(partitions_of(store.rows["key"]), changes.replaced)]]
        store.remove(gone[store.find(gone) >= 0])
        _set(store, changes.served["key"].copy(), changes.served["weights"])

    def store(self, name: str) -> "RowStore":
        from paceline.tables.sparse.store import RowStore  # It needs numba, which most models never load.

        if name not in self._stores:
            keys, weights = self._load(name)
            _set(store := RowStore(Accessor(rule="", dim=weights.shape[1])), keys.copy(), weights)
            store.remove(keys[:0].copy())  # So that its kernel is loaded before any request waits for that.
            self._stores[name] = store
        return self._stores[name]


def _set(store: "RowStore", keys: Keys, weights: Floats) -> None:
    numbers = store.find(keys)
    numbers[numbers < 0] = store.add(keys[numbers < 0])
    store.rows["weights"][numbers] = weights
