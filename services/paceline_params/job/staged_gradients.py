"""In `async` mode, the pushes that a shard holds until the coordinator says which to apply."""

from paceline.channel.memory import BufferPool
from paceline.wire.messages.parameters import Push


class StagedGradients:
    def __init__(self, pool: BufferPool) -> None:
        self._pool = pool
        self._staged: dict[tuple[int, int], tuple[Push, memoryview]] = {}

    def add(self, push: Push, pushed: memoryview) -> None:
        """Its sender is then free. Those of earlier generations go."""
        self._drop([name for name in self._staged if name[0] < push.generation])
        if (name := (push.generation, push.index)) not in self._staged:
            self._staged[name] = (push, self._pool.keep(pushed))

    def get(self, name: tuple[int, int]) -> tuple[Push, memoryview] | None:
        """As the only push of a step."""
        if name not in self._staged:
            return None
        push, pushed = self._staged[name]
        return push.model_copy(update={"index": 0, "count": 1}), pushed

    def forget(self, applied: tuple[int, int], oldest: int) -> None:
        """This bounds what dead trainers, repeats and stale gradients leave here."""
        staged = self._staged.items()
        self._drop([name for name, (push, _) in staged if name == applied or (push.version or 0) < oldest])

    def _drop(self, names: list[tuple[int, int]]) -> None:
        for name in names:
            self._pool.give_back(self._staged.pop(name)[1])
