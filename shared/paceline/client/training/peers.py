"""What a script's worker needs of the others, and of whatever has started them.

Every worker runs the same code, and so comes to the same *exchanges* in the same order: a pass over a step's
batches, an evaluation, the boundary between two steps, and the end. A fault changes nothing before the
exchange in hand is committed, so the workers that are left make that exchange again.
"""

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NoReturn, Protocol

import torch

from paceline.base.errors import InputError, PacelineError
from paceline.base.values import Json
from paceline.checkpoint.run_folder import RunFolder, Summary
from paceline.collective.audit import ComputedWrongly
from paceline.collective.group import Group
from paceline.config.job import ScriptJob
from paceline.service.admission import own_variables
from paceline.tables.dense.arithmetic_check import describe_environment, layer_bits, optimizer_bits
from paceline.tables.dense.portable_sqrt import use_portable_sqrt
from paceline.tables.dense.tensor_state import StateReader
from paceline.wire.messages.admission import Arithmetic
from paceline.wire.messages.scripts import ScriptDescribed
from paceline.wire.messages.shards import Position


class BoundaryRequest(enum.IntEnum):
    """What is to happen at the next boundary. The highest of all workers' counts."""

    TRAIN = enum.auto()
    CHECKPOINT = enum.auto()
    PAUSE = enum.auto()
    STOP = enum.auto()


class RestorableState(Protocol):
    position: Position

    @property
    def device(self) -> torch.device: ...

    def restore(self, reader: StateReader) -> None: ...

    def send(self, group: Group, receivers: list[int]) -> None: ...


class Peers(ABC):
    launched: ClassVar["Peers | None"] = None
    """Set by the trainer service, before it runs a script."""

    def __init__(self) -> None:
        self.generation, self.request = 0, BoundaryRequest.TRAIN
        self.saved_step = -1
        """That of the newest checkpoint."""
        self.names: Sequence[str] = ()
        """Of the group's workers, by rank."""

    def find_arithmetic(self, device: torch.device) -> None:
        self._device = device
        use_portable_sqrt()
        self.arithmetic = Arithmetic(
            bits=self._known_bits(), environment=describe_environment(device) | own_variables()
        )

    def repeats_admission(self) -> bool:
        return self._known_bits() == self.arithmetic.bits

    def _known_bits(self) -> dict[str, str]:
        with torch.autocast(self._device.type, enabled=False):
            return layer_bits(self._device) | optimizer_bits("adamw", self._device)

    @abstractmethod
    def go_back(self, wrong: ComputedWrongly) -> NoReturn:
        """Every worker calls it. The run goes on in new processes, from before the unchecked work."""

    @property
    @abstractmethod
    def is_main(self) -> bool: ...

    @abstractmethod
    def resolve_settings(self, declared: ScriptJob) -> ScriptJob:
        """The script's own settings, with those of whatever has started it."""

    @abstractmethod
    def join(self, folder: RunFolder, script: ScriptDescribed, state: RestorableState) -> None:
        """Pin the run, and bring `state` to where it stands."""

    @abstractmethod
    def attempts(self) -> Iterator[Group]:
        """A group for each attempt at an exchange, until one is committed here or by another worker."""

    @abstractmethod
    def hold(self) -> None:
        """This worker needs nothing more from the exchange in hand, and may go on if another has."""

    @abstractmethod
    def commit(self) -> None:
        """Once every worker is known to `hold`. Raises PeerFault if it is too late for that."""

    def hold_and_commit(self, group: Group) -> None:
        self.hold()
        group.all_gather(b"\0")
        self.commit()

    @abstractmethod
    def wait_between_steps(self) -> None:
        """After PAUSE or STOP. It returns if the run goes on."""

    @abstractmethod
    def publish(self, line: Json, total_steps: int | None) -> None: ...

    @abstractmethod
    def end(self, summary: Summary) -> None:
        """The loop is over, and the script goes on. A later evaluation calls it again."""

    def skip_the_rest(self) -> NoReturn:
        """After `end`: the script is not to go on."""
        raise SystemExit(0)

    @abstractmethod
    def fail(self, summary: Summary) -> None:
        """An exception is leaving the loop."""

    @abstractmethod
    def exit(self, error: PacelineError) -> NoReturn:
        """For an error that cannot be raised, as it comes during a `break`."""


def agree_on(group: Group, place: str, own: Any) -> list[Any]:
    """Every worker's value, if all have come to the same place in the script."""
    places, values = zip(*group.all_gather_values([place, own]), strict=True)
    if other := next((each for each in places if each != places[0]), None):
        raise InputError(
            f"one worker has come to {places[0]}, and another to {other}. Every worker must run each loop "
            "over a step or an evaluation, and each `break`: decide by step.means or an evaluation's, not by "
            "is_main, the clock or a worker's own batches."
        )
    return list(values)
