"""`Dataset`: one record at a time, by number, for a plain DataLoader and its samplers."""

import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.utils.data
from torch.utils.data._utils.collate import default_collate_fn_map

from paceline.base.errors import InputError
from paceline.base.url_secrets import add_secrets, known_secrets
from paceline.base.values import Json
from paceline.config.data import DataConfig, Split
from paceline.data.base_kind import Encoder
from paceline.data.chunk import Chunk
from paceline.data.kinds import kind_of
from paceline.data.listing.list_files import check_split, list_files
from paceline.data.order.shuffle import derive_seed
from paceline.data.random_access import RecordIndex

Tensors = dict[str, torch.Tensor]

_BAG_VALUES = ("bag_keys", "bag_weights")
_OF_A_SEQUENCE = ("mix", "batch_size", "drop_last", "shuffle", "buffer_size", "balance_classes", "packing")


class Dataset(torch.utils.data.Dataset[Tensors]):
    """The good records of a split, in file order. An item is one row of what `Loader` gives.

    Text is one document to an item, as under `packing = "pad"`. Making a Dataset reads the data through
    once, to find the good records.

    Args:
        path: Files, folders, globs or URLs. The keys of a job's `[data]` are keywords too, other than those
            that order or batch records.
        seed: With the epoch and the index, it decides a picture's crop and flip.
    """

    def __init__(
        self,
        path: str | Path | Sequence[str | Path] | None = None,
        *,
        seed: int = 0,
        split: Split = "train",
        **data: Any,
    ) -> None:
        check_split(split)
        fixed = {"shuffle": False} | ({"packing": "pad"} if data.get("kind", "text") == "text" else {})
        for key in _OF_A_SEQUENCE:
            if key in data and data[key] != fixed.get(key):
                raise InputError(f"a Dataset gives single records, so it takes no {key}; use paceline.Loader")
        self.config = DataConfig.parse({"path": path, **data, **fixed}).anchored(Path.cwd())
        self.seed, self.epoch = seed, 0
        self._kind = kind_of(self.config)
        self._records = RecordIndex(self.config, list_files(self.config, split))
        self._encoder: Encoder | None = None

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Tensors:
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"there is no record {index}; the Dataset has {len(self):,}")
        index %= len(self)
        self._encoder = self._encoder or self._kind.encoder()
        chunk = Chunk([self._records[index]], derive_seed(self.seed, "item", self.epoch, index))
        rows, counts = self._encoder.encode(chunk)
        if counts.faults or not len(rows):
            reason = counts.faults[0]["reason"] if counts.faults else "it is longer than max_length"
            raise InputError(f"record {index} gives no row: {reason}. paceline.Loader skips such records.")
        if len(rows) > 1:
            raise InputError(f"record {index} gives a row for each turn's reasoning; use paceline.Loader")
        row = {
            name: torch.from_numpy(array) if name in _BAG_VALUES else torch.from_numpy(array)[0]
            for name, array in self._kind.collate(rows).items()
        }
        return _RowWithBags(row) if "bag_offsets" in row else row

    def set_epoch(self, epoch: int) -> None:
        """Draw new crops and flips. A DataLoader's `persistent_workers` keep the epoch they started with."""
        self.epoch = epoch

    def report(self) -> Json:
        """What the data holds: `records`, `skipped_records` and `bad_records`."""
        return self._records.counts.full_report()

    def __getstate__(self) -> Json:
        return {**vars(self), "_encoder": None, "_urls": known_secrets()}

    def __setstate__(self, state: Json) -> None:
        add_secrets(state.pop("_urls"))  # A fork server may be older than this Dataset.
        vars(self).update(state)


class _RowWithBags(Tensors):
    """Bags differ in length, so they cannot be stacked. This type tells `default_collate` to join them."""


def _join_rows(rows: Sequence[Tensors], **_: object) -> Tensors:
    batch = {
        name: (torch.cat if name in _BAG_VALUES else torch.stack)([row[name] for row in rows])
        for name in rows[0]
    }
    sizes = torch.tensor([len(row["bag_keys"]) for row in rows])
    batch["bag_offsets"] += (sizes.cumsum(0) - sizes)[:, None]
    return batch


default_collate_fn_map[_RowWithBags] = _join_rows  # The way to extend it that `default_collate` documents.
