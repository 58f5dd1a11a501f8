"""A `geo` trainer's copy of the rows of a sparse table that it has met. It belongs to the recipe's thread.

A row is pulled when it is first read, and again only when some trainer has changed it. The table's rule
steps the rows here, and its state stays here. Admission, eviction and shrinking are left to the shards.
"""

import numpy as np

from paceline.config.table import TableConfig
from paceline.model.sparse_tables import ReadRows
from paceline.tables.sparse.gradients import RowGradients
from paceline.tables.sparse.keys import Floats, Keys
from paceline.tables.sparse.merging import merge
from paceline.tables.sparse.table import SparseTable
from paceline.tables.sparse.update_rule import Rules
from paceline.wire.messages.model import TableSpec


class LocalTable:
    def __init__(self, spec: TableSpec, rule_files: list[str]) -> None:
        self._name, self._most_rows, self._rules = spec.name, spec.config.max_rows, Rules(rule_files)
        self._config = spec.config.model_copy(update={"admission": 1, "max_rows": None, "max_bytes": None})
        self._stepped = SparseTable(self._name, self._config, rules=self._rules)
        self._pulled = self._plain_table()
        """The rows as the shards have them."""

    def catch_up(self, changes: list[tuple[Keys, Floats]] | None) -> None:
        """With None, any row may have changed."""
        if self._most_rows and max(self._stepped.store.count, self._pulled.store.count) > 2 * self._most_rows:
            self._stepped, changes = SparseTable(self._name, self._config, rules=self._rules), None
        if changes is None:
            self._pulled = self._plain_table()
        for keys, values in changes or ():
            is_met = self._pulled.store.find(keys) >= 0
            self._pulled.assign(keys[is_met], values[is_met])

    def begin(self, read: ReadRows) -> None:
        """Before a round's local steps."""
        self._read = read
        self._met = self._plain_table().store
        self._pushed: list[RowGradients] = []

    def read(self, keys: Keys, training: bool, out: Floats) -> None:
        """`keys` are distinct."""
        new = keys[self._met.find(keys) < 0]
        if len(unknown := new[self._pulled.store.find(new) < 0]):
            self._read(
                self._name, unknown, True, values := np.empty((len(unknown), out.shape[1]), np.float32)
            )
            self._pulled.assign(unknown, values)
        self._stepped.assign(new, self._pulled.pull(new, "zeros"))
        self._met.add(new)
        self._stepped.pull(keys, "zeros", out)

    def step(self, gradients: RowGradients, lr_factor: float) -> None:
        self._stepped.push(gradients, lr_factor)
        self._pushed.append(gradients._replace(values=np.empty((len(gradients.keys), 0), np.float32)))

    def change(self) -> RowGradients | None:
        """Minus each stepped row's delta, with its shows and clicks."""
        if not self._pushed:
            return None
        rows = merge(RowGradients.join(self._pushed))
        before, after = (table.pull(rows.keys, "zeros") for table in (self._pulled, self._stepped))
        return rows._replace(values=before - after)

    def _plain_table(self) -> SparseTable:
        return SparseTable(self._name, TableConfig(dim=self._config.dim, optimizer="sum"))
