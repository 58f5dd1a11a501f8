"""What `read` and `datasets` print."""

import sys
from typing import Any, BinaryIO

import numpy as np
import orjson

from paceline.base.errors import InputError
from paceline.base.terminal import echo
from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.config.data_presets import PRESETS
from paceline.data.counting import read_in_order
from paceline.data.listing.list_files import list_files
from paceline.data.record_counts import describe_fault
from paceline.data.records import Bad
from paceline.data.text.cells import texts_of

_FAULTS_SHOWN = 100


def print_records(config: DataConfig, out: BinaryIO) -> None:
    good = bad = 0
    for file, block in read_in_order(config, list_files(config, "train")):
        for place, record in zip(block.places.tolist(), block.records, strict=True):
            if not isinstance(record, Bad):
                good += 1
                out.write(orjson.dumps(_as_json(record), option=orjson.OPT_APPEND_NEWLINE))
            elif (bad := bad + 1) <= _FAULTS_SHOWN:
                fault = file.origin.fault(place, record.reason, config.cache_dir)
                echo(f"bad record in {describe_fault(fault)}", file=sys.stderr)
    if bad > good:
        raise InputError(f"most of the records are bad ({bad:,} of {good + bad:,})")
    if bad:
        echo(f"skipped {bad:,} of {good + bad:,} records", file=sys.stderr)


def _as_json(record: Any) -> Json:
    if isinstance(record, dict) and "ids" in record:
        return {"input_ids": np.frombuffer(record["ids"], "<u4").tolist()}
    return {"text": texts_of(record)[0]}


def describe_presets() -> str:
    return "\n\n".join(
        f"{name}: {preset.description}\n"
        f"  repository: {preset.repository or 'none'}; splits: {', '.join(preset.files)}; "
        f"max_length: {preset.max_length}\n"
        f"  size: about {preset.size}; language: {preset.language}; domain: {preset.domain}; "
        f"licence: {preset.licence}"
        for name, preset in PRESETS.items()
    )
