"""`inspect --sheet`: the first pictures of an epoch, just as the model gets them."""

from contextlib import closing
from pathlib import Path

from paceline.base.errors import InputError
from paceline.config.data import DataConfig, Split
from paceline.data.image.inspection import save_sheet
from paceline.data.kinds import kind_of
from paceline.data.listing import list_files
from paceline.data.order.plan import Plan
from paceline.data.pipeline import run_inline
from paceline.storage.outputs import check_free

_PICTURES = 64


def draw_sheet(config: DataConfig, seed: int, split: Split, path: Path, overwrite: bool) -> str:
    """Write the sheet, and say what it holds."""
    if config.kind != "image":
        raise InputError(f"--sheet draws images, and this job's data is of the kind {config.kind}")
    check_free(str(path), overwrite=overwrite)
    config = config.model_copy(update={"batch_size": _PICTURES, "drop_last": False})
    listing = list_files(config, split)
    with closing(run_inline(config, seed, listing, Plan(config, listing, epochs=1))) as batches:
        images = kind_of(config).collate(next(batches)[1])["images"]
    save_sheet(images, path)
    return f"{path} shows the first {len(images)} pictures, row by row."
