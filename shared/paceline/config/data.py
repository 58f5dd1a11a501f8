"""The `[data]` section. With the seed and the files, it decides every batch."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator, model_validator

from paceline.base.digest import digest
from paceline.base.values import Json
from paceline.config.data_image import ImageKeys
from paceline.config.data_presets import PRESETS, preset_name
from paceline.config.data_source import (
    HELD_OUT,
    LOCATION_KEYS,
    ORIGIN_KEYS,
    SPLIT_KEYS,
    MixEntry,
    SourceConfig,
    Split,
)
from paceline.config.data_stream import StreamKeys
from paceline.config.data_table import TableKeys
from paceline.config.data_text import COLUMN_KEYS, TextKeys
from paceline.storage.urls import anchor

__all__ = ["DataConfig", "SourceConfig", "Split"]

_BATCH_NAMES = {
    *("labels", "input_ids", "attention_mask", "token_type_ids", "images"),
    *("numeric", "missing", "keys", "bag_offsets", "bag_keys", "bag_weights", "weights"),
}
_NO_EFFECT_ON_BATCHES = {
    "cache_dir",
    "on_bad_record",
    "trust_samples",
    "max_bad_share",
    "stream_url",
    "stream_delay",
}


class DataConfig(TextKeys, TableKeys, ImageKeys, StreamKeys, SourceConfig):
    kind: Literal["text", "table", "image"] = "text"
    mix: list[MixEntry] | None = None
    mix_by: Literal["records", "tokens"] | None = None
    weights_from_step: dict[str, list[NonNegativeFloat]] | None = None
    """Other weights for the mix's entries, by the first step that has them."""
    extra_columns: dict[str, Literal["text", "float", "int", "key"]] | None = None
    """Further columns for the batches, with what each holds."""
    batch_size: PositiveInt = 8
    drop_last: bool = False
    shuffle: bool | Literal["window"] = True
    buffer_size: PositiveInt | None = None
    """The records in a shuffle window. By default, about a mebibyte of them."""
    on_bad_record: Literal["skip", "stop"] = "skip"
    max_bad_share: Annotated[float, Field(ge=0, le=0.5)] | None = None
    """The share of the records that may be bad for one reason."""
    cache_dir: str | None = None
    trust_samples: bool = False
    """Whether files that are too large to compare whole count as the same if their samples are."""

    def sources(self, split: Split) -> list[MixEntry]:
        """The sources of `split`, each with the keys that it inherits from the top of the section."""
        shared = {key: value for key, value in self if key in SourceConfig.model_fields and value is not None}
        if self.mix is None or (split != "train" and isinstance(shared.get(split), str | list)):
            return [MixEntry.model_construct(**shared)]
        entries = [_inherit(entry, shared) for entry in self.mix]
        return [entry for entry in entries if entry.has_split(split)]

    @property
    def has_text_fields(self) -> bool:
        """Whether each record is one row, whose texts are padded to the longest of their batch."""
        if self.kind != "text":
            return "text" in (self.extra_columns or {}).values()
        sources = self.sources("train") if self.mix else [self]  # A recipe asks at every batch.
        has_two = any(each.chosen_column or each.second_text_column is not None for each in sources)
        return has_two or self.label is not None or self.extra_columns is not None

    @property
    def is_packed(self) -> bool:
        """Whether a row holds several documents, which are to stay apart."""
        return self.packing == "best_fit" and not self.has_text_fields

    def weights_at(self, step: int) -> tuple[int, list[float]]:
        """The step since which they hold, and the weights of the mix's entries."""
        changes = {1: [each.weight for each in self.sources("train")]}
        changes |= {int(first): weights for first, weights in (self.weights_from_step or {}).items()}
        return max(change for change in changes.items() if change[0] <= step)

    def has_split(self, split: Split) -> bool:
        return any(source.has_split(split) for source in self.sources(split))

    def anchored(self, folder: Path) -> Self:
        update: Json = {}
        if self.mix:
            update["mix"] = [entry.anchored(folder) for entry in self.mix]
        if self.transform:
            update["transform"] = anchor(self.transform, folder)
        if self.cache_dir:
            update["cache_dir"] = anchor(self.cache_dir, folder)
        if self.tokenizer and _names_a_file(self.tokenizer, folder):
            update["tokenizer"] = anchor(self.tokenizer, folder)
        return super().anchored(folder).model_copy(update=update)

    def result_settings(self) -> Json:
        """The settings that can alter the batches, flat, under keys such as "mix.0.weight"."""
        settings = self.model_dump(mode="json", exclude_none=True, exclude=_NO_EFFECT_ON_BATCHES)
        mix = enumerate(settings.pop("mix", ()))
        settings |= {f"mix.{index}.{key}": value for index, entry in mix for key, value in entry.items()}
        flat = {"tokenizer": "bytes", **settings}.items()
        # That value only silences a check, so a run that the check has stopped can take it.
        return {key: value for key, value in flat if not (key.endswith("special_tokens") and value == "text")}

    def portable_settings(self) -> Json:
        """`result_settings` less file locations, which may differ between machines."""
        settings = self.result_settings() | (
            {"transform": Path(self.transform).name} if self.transform else {}
        )
        return {key: "a file" if _is_location(key, value) else value for key, value in settings.items()}

    def fingerprint(self, seed: int) -> str:
        """A digest of the seed and `portable_settings`, as far as chunks and their rows depend on them."""
        return digest(
            seed, {key: each for key, each in self.portable_settings().items() if key != "weights_from_step"}
        )

    @field_validator("weights_from_step", mode="before")
    @classmethod
    def _check_steps(cls, value: Any) -> Any:
        if isinstance(value, dict) and not all(str(step).isdecimal() and int(step) for step in value):
            raise ValueError("gives weights by the number of a step, as in { 8000 = [1, 3] }")
        return {str(int(step)): each for step, each in value.items()} if isinstance(value, dict) else value

    @field_validator("tokenizer", "cache_dir", mode="before")
    @classmethod
    def _spell_path(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value

    @field_validator("shuffle", mode="before")
    @classmethod
    def _check_shuffle(cls, value: Any) -> Any:
        if not isinstance(value, bool) and value != "window":
            raise ValueError(f'should be true, false or "window", not {value!r}')
        return value

    @model_validator(mode="before")
    @classmethod
    def _take_preset_length(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(values.get("preset"), str):
            return {"max_length": PRESETS[preset_name(values["preset"])].max_length, **values}
        return values

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        for kind, keys in (("table", TableKeys), ("image", ImageKeys)):
            for key, field in keys.model_fields.items():
                fits = kind == self.kind or (key, self.kind) in (
                    ("label", "image"),
                    ("label", "text"),
                    ("classes", "text"),
                )
                if not fits and getattr(self, key) != field.get_default(call_default_factory=True):
                    raise ValueError(f'{key} goes with kind = "{kind}"; set that, or remove {key}')
        return self

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        sources = self.sources("train")
        if self.kind == "text" and self.has_text_fields and self.packing == "concat":
            raise ValueError(
                "with a label, a second text or further columns, each record is a row; remove packing"
            )
        if self.kind == "text" and self.label is not None and any(each.has_responses for each in sources):
            raise ValueError("label goes with text_column, and not with conversations or completions")
        if self.kind == "text" and self.classes and self.label is None:
            raise ValueError("classes names the values of a label; set label too")
        if len({(each.chosen_column is None, each.second_text_column is None) for each in sources}) > 1:
            raise ValueError("all entries of a mix need chosen_column or second_text_column, if one has it")
        for name in sorted(_BATCH_NAMES & {*(self.extra_columns or ()), *(self.sequences or ())}):
            raise ValueError(f"a batch has its own {name!r}; rename that column")
        return self

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        changes = list((self.weights_from_step or {}).values())
        if self.mix_by and not self.mix:
            raise ValueError("mix_by goes with mix")
        if self.mix_by == "tokens" and (self.kind != "text" or self.has_text_fields):
            raise ValueError('mix_by = "tokens" is for documents and conversations; remove it')
        if self.mix_by != "tokens" and (changes or not all(each.weight for each in self.mix or ())):
            raise ValueError('weights_from_step and a weight of 0 need mix_by = "tokens"')
        for weights in (*changes, [each.weight for each in self.mix or ()]) if self.mix else ():
            if len(weights) != len(self.mix or ()) or not any(weights):
                raise ValueError(f"{weights} should have a weight for each entry of the mix, and not all 0")
        return self

    @model_validator(mode="after")
    def _check_endless(self) -> Self:
        if (self.stream_url or self.stream_start) and not self.stream:
            raise ValueError("stream_url and stream_start go with stream")
        if not self.is_endless:
            if self.stream_delay:
                raise ValueError("stream_delay goes with stream or follow")
            return self
        for key in (
            "mix",
            "preset",
            "dataset",
            "max_samples",
            *("path", "follow") * bool(self.stream),
        ):
            if getattr(self, key):
                raise ValueError(
                    f"{key} does not go with {'stream' if self.stream else 'follow'}; remove one"
                )
        if self.has_split_column:
            raise ValueError("split_column does not go with endless data; remove it")
        if self.follow and not isinstance(self.path, str):
            raise ValueError("follow needs one folder or one Source in path")
        if self.held_out("validation") or self.held_out("test"):
            raise ValueError(
                "no share of endless data is held out, since each step's figures are from before it trains. "
                "Name files in validation, or remove it"
            )
        if self.kind == "image" or (self.kind == "text" and self.label is not None and not self.classes):
            raise ValueError("endless data is a table or text, and labelled text must list its classes")
        return self

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        named = [key for key in ORIGIN_KEYS if getattr(self, key)]
        if self.mix and named:
            raise ValueError(f"{named[0]} and mix are both set; make {named[0]} an entry of the mix")
        if not (self.mix or named or self.stream):
            raise ValueError('no data is named; set path = "FILE", or preset, dataset or mix')
        if self.packing == "concat" and any(source.has_responses for source in self.sources("train")):
            raise ValueError('packing = "concat" would split conversations; use "best_fit" or "pad"')
        return self


def _inherit(entry: MixEntry, shared: Json) -> MixEntry:
    chooses_columns = any(getattr(entry, key) is not None for key in COLUMN_KEYS)
    keys = shared.keys() - (COLUMN_KEYS if chooses_columns else ())
    if entry.split_column is not None:  # It has its own way of holding out.
        keys -= {
            *SPLIT_KEYS,
            *(key for key in HELD_OUT if entry.has_split_column and isinstance(shared.get(key), float)),
        }
    elif any(isinstance(getattr(entry, key), float) for key in HELD_OUT) and "split_column" in shared:
        keys -= {*SPLIT_KEYS}
    inherited = {key: shared[key] for key in keys if getattr(entry, key) is None}
    return entry.model_copy(update=inherited)


def _names_a_file(tokenizer: str, folder: Path) -> bool:
    """Tells a path from a hub id, which looks like a relative one."""
    if tokenizer.endswith(".json") or tokenizer.startswith((".", "/", "~")):
        return True
    return tokenizer != "bytes" and (folder / tokenizer / "tokenizer.json").exists()


def _is_location(key: str, value: Any) -> bool:
    if key == "tokenizer":
        return Path(value).is_absolute()
    return key.rpartition(".")[2] in LOCATION_KEYS and not isinstance(value, float)
