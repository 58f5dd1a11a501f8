"""Computes the records of all waiting requests together. The weights change only between batches."""

import asyncio
import logging
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple, NoReturn, TypeVar

from paceline.base.errors import InputError
from paceline.base.worker_thread import WorkerThread
from paceline.model.prediction import Prediction
from paceline_server.follower import Delta, ServedModel

log = logging.getLogger(__name__)

T = TypeVar("T")
_BATCH_RECORDS = 1024


class Predictions(NamedTuple):
    step: int
    predictions: list[Prediction]


class Batcher:
    def __init__(self) -> None:
        self.model: ServedModel | None = None
        self.batches = 0
        self._waiting: asyncio.Queue[tuple[list[Any], asyncio.Future[Predictions]]] = asyncio.Queue()
        self._thread, self._turn = WorkerThread("predict"), asyncio.Lock()

    @property
    def waiting(self) -> int:
        return self._waiting.qsize()

    def predict(self, records: list[Any]) -> "asyncio.Future[Predictions]":
        self._waiting.put_nowait((records, answer := asyncio.get_running_loop().create_future()))
        return answer

    async def apply(self, delta: Delta) -> None:
        assert self.model
        await self._in_turn(self.model.apply, delta)

    async def run(self) -> NoReturn:
        while True:
            requests = [await self._waiting.get()]
            count = len(requests[0][0])
            while self.waiting and count < _BATCH_RECORDS:
                requests.append(self._waiting.get_nowait())
                count += len(requests[-1][0])
            self.batches += 1
            results = await self._in_turn(self._compute, [records for records, _ in requests])
            for (_, answer), result in zip(requests, results, strict=True):
                if not answer.done():
                    answer.set_result(result) if isinstance(result, Predictions) else answer.set_exception(
                        result
                    )
            await asyncio.sleep(0)

    async def _in_turn(self, work: Callable[[Any], T], argument: Any) -> T:
        """A small model is not worth a change of threads."""
        async with self._turn:
            return (
                work(argument)
                if self.model and self.model.is_quick
                else await self._thread.run(work, argument)
            )

    def _compute(self, requests: list[list[Any]]) -> list[Predictions | Exception]:
        """If the batch fails, it is split, so that none fails for another's records."""
        model = self.model
        assert model
        try:
            read = model.predictor.read([record for records in requests for record in records])
            predictions = iter(model.predictor.predict(read))
        except Exception as error:
            if len(requests) > 1:
                half = len(requests) // 2
                return self._compute(requests[:half]) + self._compute(requests[half:])
            if not isinstance(error, InputError):
                log.exception("the recipe has raised")
            return [error]
        return [Predictions(model.step, list(islice(predictions, len(records)))) for records in requests]
