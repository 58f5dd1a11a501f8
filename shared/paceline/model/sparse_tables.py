"""A job's sparse tables as its recipe sees them, whether their rows lie on shards or in exported files."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Self

import torch

from paceline.base.errors import InputError, suggest
from paceline.base.user_code import names_code
from paceline.base.values import Json
from paceline.config.table import LIMITS, TableConfig, check_table_name, foreign_to
from paceline.tables.sparse.gradients import RowGradients
from paceline.tables.sparse.keys import Floats, Keys

ReadRows = Callable[[str, Keys, bool, Floats], None]
"""Takes a table, keys, whether this is training, and where to put the rows."""


class JobTables:
    def __init__(self, settings: Mapping[str, Json], defaults: Mapping[str, Json], seed: int) -> None:
        """The job file's `settings` override the recipe's `defaults`."""
        self._settings, self._defaults, self._seed = settings, defaults, seed
        self._configs: dict[str, TableConfig] = {}
        self.anchors: dict[str, torch.Tensor] = defaultdict(lambda: torch.empty(0, requires_grad=True))
        """By table, the leaf behind which its rows enter the graph."""
        self.open(None)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def config(self, name: str) -> TableConfig:
        """A table's settings. Asking for them is what makes it part of the model."""
        if name not in self._configs:
            self._configs[name] = self._resolve(name)
        return self._configs[name]

    def in_use(self) -> dict[str, TableConfig]:
        """Once the model is built."""
        for name in sorted(self._settings.keys() - self._configs.keys()):
            fix = suggest(name, self._configs) if self._configs else "It has none, so remove the section."
            raise InputError(f"tables.{name}: the model has no embedding of that name. {fix}")
        return dict(sorted(self._configs.items()))

    def open(self, read: ReadRows | None) -> None:
        """Start a batch."""
        self._read = read
        self._gradients: dict[str, list[RowGradients]] = defaultdict(list)

    def read(self, name: str, keys: Keys, training: bool, out: Floats) -> None:
        if self._read is None:
            raise InputError(
                f"table {name!r} has no rows while the model is being built; do not call it there"
            )
        self._read(name, keys, training, out)

    def add_gradients(self, name: str, gradients: RowGradients) -> None:
        self._gradients[name].append(gradients)

    def gradients(self) -> dict[str, RowGradients]:
        return {name: RowGradients.join(parts) for name, parts in self._gradients.items()}

    def _resolve(self, name: str) -> TableConfig:
        defaults, settings = dict(self._defaults.get(name, {})), dict(self._settings.get(name, {}))
        for key in LIMITS:  # They are no part of the model: the coordinator tells the shards.
            settings.pop(key, None)
        if "dim" not in defaults | settings:
            raise InputError(f"the model's table {name!r} needs a size; set dim under [tables.{name}]")
        if "optimizer" in settings:
            defaults = {
                key: value for key, value in defaults.items() if key not in foreign_to(settings["optimizer"])
            }
        elif names_code(str(defaults.get("optimizer"))):
            raise InputError(
                f"shards load no recipe, so name the rule {defaults['optimizer']} under [tables.{name}]"
            )
        try:
            check_table_name(name)
            return TableConfig.parse({"seed": self._seed, **defaults, **settings})
        except ValueError as error:
            raise InputError(f"tables.{name}: {error}") from None
