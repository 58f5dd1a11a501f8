"""In `async` mode, moves a replica's parameters to where they will be when its gradient is applied.

A stale gradient pushes on along a way that the weights have gone already, and with momentum they overshoot.
The guess is that they keep the pace which they have had since the trainer's last batch.
"""

import torch


class Lookahead:
    def __init__(self, model: torch.nn.Module) -> None:
        self._parameters = [each for each in model.parameters() if each.requires_grad]
        self._before: list[torch.Tensor] = []
        self._version = 0

    def forget(self) -> None:
        self._before = []

    @torch.no_grad()
    def advance(self, version: int, *, behind: int, most: int) -> None:
        """The parameters are those of `version`, which the shards have left `behind` by so many updates."""
        if not self._before:
            self._before = [each.clone() for each in self._parameters] if most else []
        elif (passed := version - self._version) > 0:
            staleness = min(behind + passed - 1, most)  # As many others will come first as did last time.
            for parameter, before in zip(self._parameters, self._before, strict=True):
                ahead = torch.lerp(before, parameter, 1 + staleness / passed)
                before.copy_(parameter)
                parameter.copy_(ahead)
        self._version = version
