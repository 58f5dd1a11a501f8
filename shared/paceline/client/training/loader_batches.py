"""The batches of a `paceline.Loader` for a script. Every worker reads all rows, and collates only its own."""

import copy
from itertools import islice
from typing import Any

from paceline.base.digest import digest
from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.client.loader.loader import Loader
from paceline.client.training.batches import StepData
from paceline.data.rows import Rows


class LoaderBatches:
    def __init__(self, loader: Loader) -> None:
        if (loader._named_shard[1] or 1) > 1:
            raise InputError("Paceline divides the batches among the workers itself; remove num_shards")
        self._loader = copy.copy(loader)  # It reads from the same position, and leaves that one there.
        self._loader._named_shard, self._loader._shard = (0, 1), type(loader._shard)()
        self._rows: list[Rows] = []

    @property
    def epoch(self) -> int:
        return self._loader.epoch

    def total_steps(self, batches_per_step: int, epochs: int) -> int | None:
        return None

    def identify(self) -> str:
        state = self._loader.state_dict()
        return digest(state["settings"], state["files"])

    def next_step(self, batches_per_step: int) -> StepData:
        epoch = self.epoch
        self._rows = list(islice(self._loader._rest_of_epoch(), batches_per_step))
        if not self._rows:
            raise InputError("the Loader gives no batch; check its files, batch_size and drop_last")
        if ends_epoch := self.epoch > epoch or not self._loader._has_more_of(epoch):
            self._loader.set_epoch(epoch + 1)
        return StepData(epoch, len(self._rows), ends_epoch)

    def get(self, index: int, workers: int) -> tuple[Any, int]:
        return self._loader._to_tensors(copy.deepcopy(self._rows[index])), len(self._rows[index])

    def get_again(self, index: int) -> tuple[Any, int]:
        return self.get(index, 1)

    def records(self, index: int) -> list[Json]:
        return [{"text": self._loader._kind.describe(self._loader._kind.collate(self._rows[index]))}]

    def state_dict(self) -> Json:
        return self._loader.state_dict()

    def load_state_dict(self, state: Json) -> None:
        self._loader.load_state_dict(state)

    def close(self) -> None:
        self._loader.close()
