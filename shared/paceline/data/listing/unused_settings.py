"""Refuses a setting that has no effect on any file, since those are then not read as the user thinks."""

from paceline.base.errors import InputError
from paceline.config.data import DataConfig, SourceConfig
from paceline.config.data_text import TextKeys, TextSourceKeys
from paceline.config.section import spell
from paceline.data.formats.base import File
from paceline.data.formats.detect import format_by_name
from paceline.data.formats.dispatch import FORMATS_BY_KEY
from paceline.data.splits.files import held_out_locations

_TRUE_OF_ANY = {
    "text_column": "text",
    "encoding": "utf-8",
    "header": False,
    "quoting": False,
    "split_column": False,
}
_TEXT_KEYS = (TextSourceKeys.model_fields | TextKeys.model_fields).keys() - {"tokenizer"}


def check_settings_used(config: DataConfig, sources: list[list[File]]) -> None:
    """`sources` holds the training files of each entry. The held-out ones go by their names."""
    for key in (
        sorted(_TEXT_KEYS - ({"max_length"} if config.has_text_fields else set()))
        if config.kind != "text"
        else ()
    ):
        if getattr(config, key) != DataConfig.model_fields[key].default:
            raise InputError(f'{key} goes with kind = "text"; set that, or remove {key}')
    if config.prompt_format and not (config.prompt_column or config.chosen_column):
        raise InputError("prompt_format goes with prompt_column and completion_column; set those")
    held_out = {format_by_name(location) or "" for _, location in held_out_locations(config)}
    _check(config, [file for files in sources for file in files], held_out)
    for entry, files in zip(config.mix or (), sources, strict=False):
        _check(entry, files, held_out)
    for source, files in zip(config.sources("train"), sources, strict=True):
        for file in filter(_lacks_splits, files) if source.has_split_column else ():
            raise InputError(
                f"split_column would hold nothing out of {file.path}, which has no columns to read. "
                "Remove it, or in a mix set split_column = false for that entry."
            )


def _lacks_splits(file: File) -> bool:
    if groups := file.layout.get("shelves"):
        return not all("metadata" in group for group in groups)
    return bool(file.units) and (
        file.format in ("text", "ids", "webdataset") or "split_column" not in file.layout
    )


def _check(settings: SourceConfig, files: list[File], further_formats: set[str]) -> None:
    formats = {file.format for file in files} | further_formats
    if any("metadata" in group for file in files for group in file.layout.get("shelves", ())):
        formats |= {"csv", "json"}
    for key, users in FORMATS_BY_KEY.items():
        value = getattr(settings, key)
        if files and value not in (None, _TRUE_OF_ANY.get(key)) and formats.isdisjoint(users):
            form = "plain text, which has no columns" if files[-1].format == "text" else files[-1].format
            raise InputError(
                f"{key} = {spell(value)} would have no effect, since {files[-1].path} is read as {form}. "
                f"Remove {key}, or set file_type, and for a table its delimiter."
            )
