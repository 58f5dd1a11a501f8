"""The `paceline-loader` command."""

import sys
from pathlib import Path
from typing import Annotated, Literal, NoReturn

from cyclopts import Parameter

from paceline.base.terminal import echo
from paceline.service.command import Overwrite, new_app, run_app
from paceline.service.options import ServeOptions

app = new_app("paceline-loader", "Reads data files and emits shuffled chunks of raw records.")

_Split = Literal["train", "validation", "test"]  # Importing the job file's own would slow down --help.


@app.command
def serve(job: Path, /, *, options: ServeOptions | None = None) -> None:
    """Join the job on PACELINE_REDIS_URL and read for it. It reads only `seed` and `[data]`."""
    from paceline.config.load import load_data
    from paceline.service.service import Service, serve
    from paceline_loader.service import LoaderService

    async def main(service: Service) -> None:
        seed, config = load_data(job)
        await LoaderService(service, config, seed).run()

    serve("loader", options or ServeOptions(), job, main)


@app.command
def read(
    path: str,
    /,
    *more: str,
    text_column: str | None = None,
    file_type: str | None = None,
    documents: Literal["paragraph", "line", "file", "end_of_text"] | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    escape: str | None = None,
    sheet: str | None = None,
    records_key: str | None = None,
    header: Annotated[bool | None, Parameter(negative="--no-header")] = None,
    quoting: Annotated[bool | None, Parameter(negative="--no-quoting")] = None,
) -> None:
    """Print each text record, unfiltered and in file order, as a JSON line. Bad ones go to standard error.

    Args:
        path: A file, a folder, a glob or a URL.
        text_column: The column's name or, in a file with no header, its number from 0.
        file_type: text, jsonl, json, csv, tsv, parquet, arrow, xlsx or bin, in place of the detected one.
        documents: What a record of plain text is.
        encoding: The files' encoding, if it is not UTF-8 and they have no byte-order mark.
        delimiter: What stands between fields, in place of the detected one.
        escape: What stands before a quote or a delimiter within a field.
        sheet: The name of a workbook's sheet.
        records_key: In a JSON file that is one object, the key of the list of records.
        header: Whether the first row names the columns.
        quoting: Whether a double quote can enclose a field.
    """
    from paceline.config.data import DataConfig
    from paceline_loader.printing import print_records

    numbered = text_column is not None and text_column.isdecimal() and not header
    settings = {
        "path": [path, *more],
        "text_column": int(text_column) if text_column and numbered else text_column,
        "file_type": file_type,
        "documents": documents,
        "encoding": encoding,
        "delimiter": delimiter,
        "escape": escape,
        "sheet": sheet,
        "records_key": records_key,
        "special_tokens": "ids",  # They are printed as they are spelt, however many there are.
        "header": header,
        "quoting": quoting,
        "min_length": 0,
    }
    print_records(DataConfig.parse(settings).anchored(Path.cwd()), sys.stdout.buffer)


@app.command
def datasets() -> None:
    """List the presets, which `preset = "NAME"` in `[data]` reads from the Hugging Face Hub."""
    from paceline_loader.printing import describe_presets

    echo(describe_presets())


@app.command
def inspect(
    job: Path,
    /,
    *,
    split: _Split = "train",
    chunks: int = 32,
    sheet: Path | None = None,
    overwrite: Overwrite = False,
) -> None:
    """Show what a job will see: its files, records, lengths, fill, bad records and first batch.

    Args:
        job: The job file.
        split: Which of the job's splits to look at.
        chunks: Stop after this many chunks, of about a mebibyte each. 0 reads a whole epoch.
        sheet: For images, also draw the first ones into this file, such as sheet.png.
    """
    from paceline.base.slow_wait_warning import warning_if_slow
    from paceline.config.load import load_data, load_recipe_name
    from paceline_loader.inspection import inspect_data, save_sheet

    seed, config = load_data(job)
    with warning_if_slow(f"the first chunks of the {split} data"):
        echo(inspect_data(config, seed, split, chunks or None, load_recipe_name(job)))
    if sheet:
        echo(save_sheet(config, seed, split, sheet, overwrite))


def main() -> NoReturn:
    run_app(app)
