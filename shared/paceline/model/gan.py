"""The `gan` recipe: DCGAN, for pictures of any `crop_size` and `channels`.

Both players step at once, from the same weights. So one pass over the made pictures serves both losses,
where alternating updates need two.
"""

import math
from itertools import pairwise
from typing import Any

import torch
from pydantic import PositiveInt
from torch import nn
from torch.nn import functional

from paceline.base.errors import InputError
from paceline.model.options import RecipeOptions
from paceline.model.recipe import Batch, Recipe

_SMALLEST_SIDE = 4
_WIDEST = 8
"""No layer has more than this many times `width` channels."""
_PREVIEWED = 64
_AT_ONCE = 64
_REAL_LABEL = 0.9


class GanOptions(RecipeOptions):
    latent: PositiveInt = 100
    width: PositiveInt = 64


class Generator(nn.Module):
    def __init__(self, latent: int, widths: list[int], size: int, channels: int) -> None:
        """`widths` run from the coarsest layer to the finest, and each doubles the side."""
        super().__init__()
        self.latent, self.size = latent, size
        side = math.ceil(size / 2 ** len(widths))
        layers = [nn.Linear(latent, widths[0] * side**2, bias=False), nn.Unflatten(1, (-1, side, side))]
        for wide, narrow in pairwise(widths):
            layers += [nn.BatchNorm2d(wide), nn.ReLU(), nn.ConvTranspose2d(wide, narrow, 4, 2, 1, bias=False)]
        layers += [nn.BatchNorm2d(widths[-1]), nn.ReLU(), nn.ConvTranspose2d(widths[-1], channels, 4, 2, 1)]
        self.layers = nn.Sequential(*layers)

    def forward(self, noise: torch.Tensor) -> torch.Tensor:
        return torch.tanh(self.layers(noise)[..., : self.size, : self.size])


class Discriminator(nn.Sequential):
    """Its norms keep no running statistics, which would blend those of real and of made pictures."""

    def __init__(self, widths: list[int], size: int, channels: int) -> None:
        layers = [nn.Conv2d(channels, widths[0], 4, 2, 1), nn.LeakyReLU(0.2)]
        for narrow, wide in pairwise(widths):
            norm = nn.BatchNorm2d(wide, track_running_stats=False)
            layers += [nn.Conv2d(narrow, wide, 4, 2, 1, bias=False), norm, nn.LeakyReLU(0.2)]
        super().__init__(*layers, nn.Flatten(), nn.Linear(widths[-1] * (size >> len(widths)) ** 2, 1))


class DCGAN(nn.Module):
    def __init__(self, size: int, channels: int, options: GanOptions) -> None:
        super().__init__()
        halvings = (size // _SMALLEST_SIDE).bit_length() - 1
        widths = [options.width * min(2**level, _WIDEST) for level in range(halvings)]
        self.generator = Generator(options.latent, widths[::-1], size, channels)
        self.discriminator = Discriminator(widths, size, channels)
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, real: torch.Tensor, noise: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits of being real: for the real pictures, and for those made from the noise."""
        return self.discriminator(real), self.discriminator(self.generator(noise))


class Gan(Recipe):
    def build(self) -> nn.Module:
        data = self.data
        if data.kind != "image":
            raise InputError(f'the gan recipe needs data.kind = "image", not "{data.kind}"')
        if data.crop_size < 2 * _SMALLEST_SIDE:
            raise InputError(f"the gan recipe needs a data.crop_size of at least {2 * _SMALLEST_SIDE}")
        return DCGAN(data.crop_size, data.channels, GanOptions.of(self.options))

    def loss(self, model: Any, batch: Batch) -> dict[str, torch.Tensor]:
        images = batch["images"]
        real, made = model(images, _noise(model, len(images)))
        return {
            "discriminator": _log_loss(real, _REAL_LABEL) + _log_loss(made, 0.0),
            "generator": _log_loss(made, 1.0),
        }

    def default_optimizer(self) -> dict[str, Any]:
        """No momentum: players who step at once circle each other, and momentum widens the circles."""
        return {"name": "adam", "lr": 5e-4, "betas": [0.0, 0.99]}

    def sample(self, model: Any, *, prompt: str, length: int, temperature: float) -> torch.Tensor:
        """`length` pictures, from noise that is scaled by `temperature`."""
        if prompt:
            raise InputError("the gan recipe takes no prompt; choose other pictures with --seed")
        noise = _noise(model, length) * temperature
        return torch.cat([model.generator(part) for part in noise.split(_AT_ONCE)])

    def preview(self, model: nn.Module) -> torch.Tensor:
        return self.sample(model, prompt="", length=_PREVIEWED, temperature=1.0)


def _noise(model: DCGAN, count: int) -> torch.Tensor:
    return torch.randn(count, model.generator.latent, device=next(model.parameters()).device)


def _log_loss(logits: torch.Tensor, label: float) -> torch.Tensor:
    logits = logits.float()
    return functional.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))
