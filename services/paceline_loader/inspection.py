"""What `inspect` prints. It runs the job's own lanes and encoder, so it shows what training will get."""

from collections import Counter
from contextlib import closing
from itertools import islice
from pathlib import Path

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.data import DataConfig, Split
from paceline.data.formats.base import files_of
from paceline.data.image.inspection import draw_sheet
from paceline.data.kinds import kind_of
from paceline.data.listing.list_files import list_files
from paceline.data.order.lanes import open_lanes
from paceline.data.pipeline import encode_chunk, first_batch
from paceline.data.record_counts import RecordCounts, describe_fault
from paceline.data.rows import Rows
from paceline.model.row_checks import check_rows_for
from paceline.storage.outputs import check_can_write

_PICTURES = 64


def inspect_data(
    config: DataConfig, seed: int, split: Split, most_chunks: int | None, recipe: str | None = None
) -> str:
    kind, listing = kind_of(config), list_files(config, split)
    encoder, measurer = kind.encoder(), kind.measurer()
    counts, row_count, whole = RecordCounts(), 0, False
    head: list[Rows] = []
    with closing(open_lanes(config, seed, listing)) as lanes:
        for chunk, is_last in islice(lanes.first_epoch(), most_chunks):
            rows, counted = encode_chunk(encoder, chunk)
            check_rows_for(recipe, config, rows)
            measurer.add(chunk, rows)
            if row_count < config.batch_size and len(rows):
                head.append(rows)
            counts, row_count, whole = counts + counted, row_count + len(rows), is_last
    batches = row_count // config.batch_size if config.drop_last else -(-row_count // config.batch_size)
    facts = dict(map(_describe_source, listing["sources"]))
    facts["read"] = "one whole epoch" if whole else f"the first {most_chunks} chunks (--chunks 0 reads all)"
    facts |= {"records": f"{counts.records - counts.skipped:,}", "bad records": f"{counts.skipped:,}"}
    facts |= measurer.facts() | {"rows": f"{row_count:,}, in {batches:,} batches of {config.batch_size}"}
    facts |= {key.replace("_", " "): str(n) for key, n in counts.report().items() if key != "bad_records"}
    width = max(map(len, facts))
    sections = ["\n".join(f"{name:<{width}}  {value}" for name, value in facts.items())]
    if counts.faults:
        sections.append("\n".join(["The first bad records:", *map(describe_fault, counts.faults)]))
    if head:
        batch = kind.collate(Rows.join(head).between(0, config.batch_size))
        sections.append(f"The first batch:\n{kind.describe(batch)}")
    return "\n\n".join(sections)


def _describe_source(source: Json) -> tuple[str, str]:
    files = files_of(source)
    forms = Counter(" ".join(filter(None, (file.compression, file.format))) for file in files)
    listed = ", ".join(f"{count:,} {form} file{'s' * (count > 1)}" for form, count in forms.items())
    size, units = sum(file.size or 0 for file in files), sum(file.used_units for file in files)
    return source["name"], f"{listed}; {size / 1e6:,.1f} MB in {units:,} units"


def save_sheet(config: DataConfig, seed: int, split: Split, path: Path, overwrite: bool) -> str:
    """Write the sheet, and say what it holds."""
    if config.kind != "image":
        raise InputError(f"--sheet draws images, and this job's data is of the kind {config.kind}")
    check_can_write(str(path), overwrite=overwrite)
    config = config.model_copy(update={"batch_size": _PICTURES, "drop_last": False})
    images = kind_of(config).collate(first_batch(config, seed, list_files(config, split))[1])["images"]
    try:
        draw_sheet(images).save(path)  # The suffix picks the format.
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write the sheet to {path}: {error}") from None
    return f"{path} shows the first {len(images)} pictures, row by row."
