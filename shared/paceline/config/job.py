"""The job file as a whole, and its smaller sections."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from paceline.base.digest import digest
from paceline.base.errors import suggest
from paceline.base.user_code import names_code
from paceline.base.values import MOST_REPLICAS, Json, ReplicaCount
from paceline.config.data import DataConfig
from paceline.config.launch import LaunchConfig
from paceline.config.locations import import_folder
from paceline.config.machine import cores, gpus
from paceline.config.optimizer import ARGUMENTS, OptimizerConfig
from paceline.config.section import Section
from paceline.config.table import LIMITS, TableName, TableSettings
from paceline.config.train import ScriptTrainConfig, TrainConfig
from paceline.config.watch_section import WatchConfig
from paceline.storage.urls import anchor

BUILT_IN_RECIPES = {
    "lm": "paceline.model.lm.recipe:LanguageModel",
    "dpo": "paceline.model.lm.dpo:Dpo",
    "classify": "paceline.model.classify.recipe:Classifier",
    "ctr": "paceline.model.ctr:ClickThrough",
    "gan": "paceline.model.gan:Gan",
}

Seed = Annotated[int, Field(ge=0, lt=2**63)]
Transport = Literal["auto", "tcp", "bus"]


class ModelConfig(Section):
    model_config = ConfigDict(extra="allow")

    recipe: str

    @property
    def options(self) -> Json:
        return dict(self.model_extra or {})

    @property
    def recipe_file(self) -> Path | None:
        return None if self.recipe in BUILT_IN_RECIPES else Path(self.recipe.rpartition(":")[0])

    def anchored(self, folder: Path) -> Self:
        update = {"recipe": anchor(self.recipe, folder)} if self.recipe_file else {}
        pretrained = self.options.get("pretrained")
        if isinstance(pretrained, str) and Path(anchor(pretrained, folder)).is_dir():
            update["pretrained"] = anchor(pretrained, folder)
        return self.model_copy(update=update)

    @field_validator("recipe")
    @classmethod
    def _check_recipe(cls, recipe: str) -> str:
        if recipe not in BUILT_IN_RECIPES and not names_code(recipe):
            choice = suggest(recipe, BUILT_IN_RECIPES)
            raise ValueError(f'unknown recipe {recipe!r}. {choice} Name your own as "my_file.py:MyRecipe".')
        return recipe


class Replicas(Section):
    loader: ReplicaCount = 1
    tokenizer: ReplicaCount = 1
    params: ReplicaCount = 1
    trainer: int | None = Field(default=None, ge=0, le=MOST_REPLICAS)
    """With 0, trainers come from elsewhere."""
    coordinator: ReplicaCount = 1
    copies: int = Field(default=1, ge=1, le=4)
    """How many processes hold each of the `params` shards."""

    def processes(self) -> dict[str, Any]:
        """By service. That of `trainer` may be None."""
        return self.model_dump(exclude={"copies"}) | {"params": self.params * self.copies}

    def with_processes(self, counts: Mapping[str, int]) -> Self:
        """Params processes beyond whole shards are spares."""
        shards = {"params": max(counts["params"] // self.copies, 1)} if counts.get("params") else {}
        return self.model_copy(update={**counts, **shards})


class DataJob(Section):
    """As much of a job as the loader and the tokenizer read."""

    seed: Seed = 0
    data: DataConfig


class TablesJob(Section):
    """As much of a job as a shard reads. The rest reaches it from the coordinator."""

    tables: dict[TableName, TableSettings] = Field(default_factory=dict)
    optimizer: OptimizerConfig | None = None

    @property
    def optimizer_files(self) -> list[str]:
        """The user's own class, if the job names one."""
        return [self.optimizer.name] if self.optimizer and names_code(self.optimizer.name) else []

    @property
    def rule_files(self) -> list[str]:
        """The users' rules that its tables name."""
        return [rule for each in self.tables.values() if names_code(rule := each.get("optimizer", ""))]


class TrainerJob(TablesJob, DataJob):
    """As much of a job as a trainer reads. The rest reaches it from the coordinator."""

    model: ModelConfig

    @property
    def code_beside_recipe(self) -> dict[str, str]:
        """The settings that name the user's other classes and functions, by key."""
        named = {f"tables.{name}.optimizer": table.get("optimizer") for name, table in self.tables.items()}
        if self.optimizer:
            named |= {"optimizer.name": self.optimizer.name, "optimizer.schedule": self.optimizer.schedule}
        named["data.transform"] = self.data.transform
        return {key: str(spec) for key, spec in named.items() if names_code(spec)}

    def fingerprint(self) -> str:
        """A digest of what a trainer must share with its job, less paths, which differ between machines."""
        tables = [[name, _without_paths(settings)] for name, settings in self.table_result_settings().items()]
        model = _without_paths(self.model.model_dump(mode="json"))
        return digest(self.data.fingerprint(self.seed), model, *tables)

    def table_result_settings(self) -> dict[str, Json]:
        tables = {
            name: {key: value for key, value in settings.items() if key not in LIMITS}
            for name, settings in sorted(self.tables.items())
        }
        return {name: settings for name, settings in tables.items() if settings}


def _without_paths(settings: Json) -> Json:
    return {
        key: Path(value).name if isinstance(value, str) and value.startswith("/") else value
        for key, value in settings.items()
    }


class BaseJob(Section):
    """What every job has, whether a recipe or a script trains it."""

    out: str = Field(min_length=1)
    transport: Transport = "auto"
    train: TrainConfig
    replicas: Replicas = Field(default_factory=Replicas)
    launch: LaunchConfig = Field(default_factory=LaunchConfig)
    watch: WatchConfig = Field(default_factory=WatchConfig)

    @property
    def local_gpus(self) -> int:
        return gpus() if self.train.device in ("auto", "cuda") else 0

    def replica_counts(self) -> dict[str, int]:
        trainers = min(
            self.local_gpus or int(self.train.device == "mps") or cores(), self.train.batches_per_step
        )
        counts = self.replicas.processes()
        return {service: trainers if count is None else count for service, count in counts.items()}

    @model_validator(mode="before")
    @classmethod
    def _expect_train(cls, values: Any) -> Any:
        """An absent [train] is reported as the missing length that it is."""
        return {"train": {}, **values} if isinstance(values, dict) else values


class ScriptReplicas(Replicas):
    """A script's workers load their own data, and hold the parameters."""

    loader: Literal[0] = 0
    tokenizer: Literal[0] = 0
    params: Literal[0] = 0
    copies: Literal[1] = 1


class ScriptJob(BaseJob):
    """A script that uses `paceline.Training`. What is set here overrides what the script sets."""

    script: str = Field(pattern=r"\.py$")
    arguments: list[str] = Field(default_factory=list)
    working_folder: str = "."
    module: str | None = None
    """Its name, if it was started by `python -m`."""
    rerun_until: int | None = None
    """Steps up to this one are being made again in a scratch folder, with `is_main` false."""
    seed: Seed | None = None
    train: ScriptTrainConfig
    replicas: ScriptReplicas = Field(default_factory=ScriptReplicas)

    @property
    def code_folder(self) -> Path:
        return import_folder(self.script, self.module)


class Job(BaseJob, TrainerJob):
    @property
    def delta_seconds(self) -> float | None:
        return self.train.delta_seconds or (1.0 if self.data.is_endless else None)

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        if not (any(self.train.length[:3]) or self.data.is_endless):
            raise ValueError("train: the job has no length; set steps or epochs, or tokens")
        if self.data.is_endless and (self.train.epochs or self.train.mode == "geo"):
            raise ValueError(
                "endless data has no epochs, and no rounds of geo mode; remove that from [train]"
            )
        if (
            self.data.is_endless
            and self.optimizer
            and self.optimizer.lacks_length
            and not any(self.train.length[:3])
        ):
            raise ValueError("optimizer.schedule needs to know when it ends; set optimizer.decay_steps")
        if self.train.tokens and self.data.kind != "text":
            raise ValueError("train.tokens goes with text; set steps or epochs")
        if self.optimizer and self.optimizer.decay_tokens and not self.train.tokens:
            raise ValueError("optimizer.decay_tokens goes with train.tokens")
        if self.train.keep_best and not self.data.has_split("validation"):
            raise ValueError("train.keep_best needs validation data; set data.validation")
        return self

    @model_validator(mode="before")
    @classmethod
    def _check_places(cls, values: Any) -> Any:
        """A key under the wrong heading is no typo, and its nearest neighbour there would mislead."""
        for section, key in _placed_keys(values) if isinstance(values, dict) else ():
            homes = [name for name, keys in _KEYS.items() if key in keys]
            if homes and section not in homes:
                place = (
                    f"under [{homes[0]}], as {homes[0]}.{key}" if homes[0] else "above the first [section]"
                )
                raise ValueError(f"{section}: {key} belongs {place}".removeprefix(": "))
        return values


AnyJob = Job | ScriptJob


def parse_any_job(values: Json) -> AnyJob:
    return ScriptJob.parse(values) if "script" in values else Job.parse(values)


_KEYS = {
    "": {*Job.model_fields},
    "data": {*DataConfig.model_fields},
    "model": {*ModelConfig.model_fields, "pretrained", "config", "activation_checkpointing", "lora"},
    "optimizer": {*OptimizerConfig.model_fields, *ARGUMENTS},
    "train": {*TrainConfig.model_fields},
    "replicas": {*Replicas.model_fields},
    "watch": {*WatchConfig.model_fields},
}


def _placed_keys(values: Json) -> Iterator[tuple[str, str]]:
    """Sections and keys. A user's recipe may give its options and its optimizers any name."""
    for section in _KEYS:
        table = values.get(section) if section else values
        if isinstance(table, dict) and not (section == "model" and ":" in str(table.get("recipe"))):
            yield from (
                (section, key) for key in table if section != "optimizer" or not isinstance(table[key], dict)
            )
