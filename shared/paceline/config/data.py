"""The `[data]` section. With the seed and the files, it decides every batch."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from paceline.base.digest import digest
from paceline.base.values import Json
from paceline.config.data_image import ImageKeys
from paceline.config.data_presets import PRESETS, preset_name
from paceline.config.data_source import LOCATION_KEYS, ORIGIN_KEYS, MixEntry, SourceConfig, Split
from paceline.config.data_table import TableKeys
from paceline.config.data_text import COLUMN_KEYS, TextKeys
from paceline.storage.urls import anchor

__all__ = ["DataConfig", "SourceConfig", "Split"]

_NO_EFFECT_ON_BATCHES = {"cache_dir", "on_bad_record", "trust_samples", "max_bad_share"}


class DataConfig(TextKeys, TableKeys, ImageKeys, SourceConfig):
    kind: Literal["text", "table", "image"] = "text"
    mix: list[MixEntry] | None = None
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

    def has_split(self, split: Split) -> bool:
        return any(source.has_split(split) for source in self.sources(split))

    def anchored(self, folder: Path) -> Self:
        update: Json = {}
        if self.mix:
            update["mix"] = [entry.anchored(folder) for entry in self.mix]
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
        settings = self.result_settings()
        return {key: "a file" if _is_location(key, value) else value for key, value in settings.items()}

    def fingerprint(self, seed: int) -> str:
        """A digest of the seed and `portable_settings`."""
        return digest(seed, self.portable_settings())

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
                fits = kind == self.kind or (key, self.kind) == ("label", "image")
                if not fits and getattr(self, key) != field.get_default(call_default_factory=True):
                    raise ValueError(f'{key} goes with kind = "{kind}"; set that, or remove {key}')
        return self

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        named = [key for key in ORIGIN_KEYS if getattr(self, key)]
        if self.mix and named:
            raise ValueError(f"{named[0]} and mix are both set; make {named[0]} an entry of the mix")
        if not self.mix and not named:
            raise ValueError('no data is named; set path = "FILE", or preset, dataset or mix')
        if self.packing == "concat" and any(source.has_responses for source in self.sources("train")):
            raise ValueError('packing = "concat" would split conversations; use "best_fit" or "pad"')
        return self


def _inherit(entry: MixEntry, shared: Json) -> MixEntry:
    chooses_columns = any(getattr(entry, key) is not None for key in COLUMN_KEYS)
    keys = shared.keys() - (COLUMN_KEYS if chooses_columns else ())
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
