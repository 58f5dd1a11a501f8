"""What a recipe shows of its model, as a file."""

import io

import torch

from paceline.base.errors import InputError
from paceline.data.image.inspection import draw_sheet
from paceline.wire.messages.training import Sample


def as_file(sample: str | torch.Tensor) -> Sample:
    if isinstance(sample, str):
        return Sample(suffix="txt", data=sample.encode(errors="replace"))
    if not (
        isinstance(sample, torch.Tensor) and sample.ndim == 4 and sample.shape[1] in (1, 3) and len(sample)
    ):
        given = list(sample.shape) if isinstance(sample, torch.Tensor) else type(sample).__name__
        raise InputError(f"a sample is text, or pictures of [count, 1 or 3, height, width], not {given}")
    file = io.BytesIO()
    draw_sheet(sample.detach().float().nan_to_num().cpu().numpy()).save(file, "png")
    return Sample(suffix="png", data=file.getvalue())
