"""The `[data]` settings that follow from `[model]`, where a job leaves them out."""

import json
from pathlib import Path

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.storage.urls import anchor

PREPROCESSOR = "preprocessor_config.json"


def fill_in_data_defaults(values: Json, folder: Path) -> None:
    data, model = values.get("data"), values.get("model")
    if not (isinstance(data, dict) and isinstance(model, dict)):
        return
    is_text, recipe, pretrained = (
        data.get("kind", "text") == "text",
        model.get("recipe"),
        model.get("pretrained"),
    )
    if is_text and recipe == "dpo":
        data |= {"chosen_column": "chosen", "rejected_column": "rejected"} | data
    if is_text and recipe == "classify":
        data.setdefault("label", "label")
    if not isinstance(pretrained, str):
        return
    pretrained = local if Path(local := anchor(pretrained, folder)).is_dir() else pretrained
    if is_text:
        data.setdefault("tokenizer", pretrained)
    elif (recipe, data["kind"]) == ("classify", "image") and not {"crop_size", "load_size"} & data.keys():
        data |= _picture_size(read_preprocessor(pretrained)) | data


def read_preprocessor(pretrained: str) -> Json:
    from paceline.storage.model_files import read_model_file

    try:
        return dict(json.loads(read_model_file(pretrained, PREPROCESSOR)))
    except (ValueError, TypeError):
        raise InputError(
            f"model.pretrained: {pretrained} has no readable {PREPROCESSOR}, so it is no model for pictures, "
            'or cannot be reached. Name one such as "microsoft/resnet-50".'
        ) from None


def _picture_size(settings: Json) -> Json:
    """transformers' processors either crop the middle out of a larger picture, or resize the whole."""
    size, crop = _side(settings.get("size", 224)), settings.get("crop_size")
    if settings.get("crop_pct") and size < 384:
        return {"crop_size": size, "load_size": int(size / settings["crop_pct"])}
    if crop and settings.get("do_center_crop", True):
        return {"crop_size": _side(crop), "load_size": max(size, _side(crop))}
    return {"crop_size": size, "load_size": size, "crop": "whole"}


def _side(size: int | Json) -> int:
    return size if isinstance(size, int) else int(size.get("shortest_edge") or size["height"])
