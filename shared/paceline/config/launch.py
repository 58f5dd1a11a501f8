"""The `[launch]` section. A back end passes over the keys of the others, so that `--on` alone switches."""

import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from paceline.config.grace_period import GRACE_SECONDS
from paceline.config.section import Section
from paceline.storage.urls import anchor

On = Literal["local", "docker", "kubernetes", "slurm", "dlc"]

SERVICES = ("coordinator", "loader", "tokenizer", "params", "trainer")

_MEBIBYTES = {"M": 1, "G": 1 << 10, "T": 1 << 20}
_SECRET_NAME = re.compile(
    r"(SECRET|TOKEN)(_|$)|PASSW(OR)?D|PASSPHRASE|(^|_)(PASS|CREDENTIALS?|\w*AUTH|\w*KEY|SECRETS)$|_PWD$"
    r"|(API|PRIVATE)_?KEY|CONNECTION_STRING|^PACELINE_REDIS_URL$"
)
_PLACE_NAME = re.compile(r"_(FILE|PATH|DIR)$|^GOOGLE_APPLICATION_CREDENTIALS$")
"""These say where a secret is."""
_URL_WITH_PASSWORD = re.compile(r"://[^/\s:@]*:[^/\s]+@")
_OWN_SBATCH_OPTIONS = (
    *("--job-name", "--clusters", "--array"),  # The job could not be found again.
    *("--wait", "--test-only", "--quiet"),  # No id would come back.
    *("--wrap", "--export", "--output"),  # It would lose its script, its secret or its log.
)


class Mount(NamedTuple):
    source: str
    """A path on the host, or the name of a volume."""
    target: str
    is_read_only: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        parts = text.removesuffix(":ro").split(":")
        is_source = parts[0].startswith("/") or re.fullmatch(r"\w[\w.-]*", parts[0])
        if len(parts) > 2 or not is_source or not parts[-1].startswith("/"):
            raise ValueError(
                f'{text!r} is not a mount; write "/path", "/host/path:/path" or "volume:/path", '
                'with ":ro" after it to forbid writing'
            )
        return cls(parts[0], parts[-1], text.endswith(":ro"))

    def holds(self, path: str) -> bool:
        return PurePosixPath(path).is_relative_to(self.target)


def mebibytes(size: str) -> int:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])i?B?", size)):
        raise ValueError(f'{size!r} is not a size; write it as "512M" or "16G"')
    return max(round(float(found[1]) * _MEBIBYTES[found[2]]), 1)


def _check_size(size: str) -> str:
    mebibytes(size)
    return size


def _check_mount(text: str) -> str:
    Mount.parse(text)
    return text


def _check_option(option: str) -> str:
    """sbatch also takes the start of a name."""
    given = re.split(r"[=\s]", option)[0]
    if own := next((name for name in _OWN_SBATCH_OPTIONS if name.startswith(given)), None):
        raise ValueError(f"with {own}, Paceline could not start and follow the job; remove {option!r}")
    return option


def _is_secret(name: str, value: str) -> bool:
    is_named_so = _SECRET_NAME.search(name.upper()) and not _PLACE_NAME.search(name.upper())
    return bool(is_named_so or _URL_WITH_PASSWORD.search(value))


def _like(pattern: str, complaint: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII | re.DOTALL):
            raise ValueError(f"{text!r} {complaint}")
        return text

    return AfterValidator(check)


Size = Annotated[str, AfterValidator(_check_size)]
Variable = Annotated[str, _like(r"[A-Za-z_]\w*", "is not the name of an environment variable")]
Image = Annotated[str, _like(r"\w[\w./:@-]*", 'is not an image; write it as "registry/name:tag"')]
Label = Annotated[str, _like(r"[\w.-]{1,100}", "may hold only letters, digits, '.', '_' and '-', up to 100")]
Option = Annotated[str, _like(r"--.+", 'is not a long option, such as "--constraint=a100"')]
Mounts = list[Annotated[str, AfterValidator(_check_mount)]]


class Resources(Section):
    """What one replica of a service gets."""

    cpus: PositiveFloat | None = None
    memory: Size | None = None
    gpus: NonNegativeInt = 0
    image: Image | None = None
    mounts: Mounts = Field(default_factory=list)
    node_selector: dict[str, str] = Field(default_factory=dict)


class KubernetesConfig(Section):
    context: str | None = None
    namespace: str | None = None
    service_account: str | None = None
    pull_secret: str | None = None
    keep_seconds: NonNegativeInt = 300


class SlurmConfig(Section):
    nodes: PositiveInt = 1
    partition: str | None = None
    account: str | None = None
    time: str | None = None
    options: list[Annotated[Option, AfterValidator(_check_option)]] = Field(default_factory=list)


class DlcConfig(Section):
    model_config = Section.model_config | {"coerce_numbers_to_str": True}  # Its ids are often all digits.

    region: Label | None = None
    endpoint: str | None = None
    workspace_id: Label | None = None
    resource_id: Label | None = None
    image: Image | None = None
    job_type: Label = "PyTorchJob"
    pod_type: Label = "Worker"
    pod_count: PositiveInt = 1
    ecs_spec: Label | None = None
    cpus: PositiveInt | None = None
    memory: Size | None = None
    gpus: NonNegativeInt | None = None
    nas_data_source_id: Label | None = None
    nas_mount_path: str = "/mnt/data"
    oss_data_source_id: Label | None = None
    oss_mount_path: str = "/mnt/oss"
    command: str | None = Field(default=None, min_length=1)
    experiment_id: Label | None = None
    environment_id: Label | None = None
    log_dir: str | None = None

    @model_validator(mode="after")
    def _check_machines(self) -> Self:
        if self.ecs_spec and (self.cpus or self.memory or self.gpus):
            raise ValueError("ecs_spec names a whole machine; remove it, or else cpus, memory and gpus")
        return self


class LaunchConfig(Section):
    image: Image = "paceline"
    mounts: Mounts = Field(default_factory=list)
    env: dict[Variable, str] = Field(default_factory=dict)
    secrets: list[Variable] = Field(default_factory=list)
    files: list[str] = Field(default_factory=list)
    check: bool = True
    grace_seconds: PositiveInt = GRACE_SECONDS
    patience_seconds: PositiveInt = 3600

    coordinator: Resources = Field(default_factory=Resources)
    loader: Resources = Field(default_factory=Resources)
    tokenizer: Resources = Field(default_factory=Resources)
    params: Resources = Field(default_factory=Resources)
    trainer: Resources = Field(default_factory=Resources)

    kubernetes: KubernetesConfig = Field(default_factory=KubernetesConfig)
    slurm: SlurmConfig = Field(default_factory=SlurmConfig)
    dlc: DlcConfig = Field(default_factory=DlcConfig)

    def resources(self, service: str) -> Resources:
        found: Resources = getattr(self, service)
        return found

    def image_of(self, service: str) -> str:
        return self.resources(service).image or self.image

    def mounts_of(self, service: str) -> list[Mount]:
        """A service's own mount takes the place of a common one with the same target."""
        mounts = map(Mount.parse, [*self.mounts, *self.resources(service).mounts])
        return list({mount.target: mount for mount in mounts}.values())

    def anchored(self, folder: Path) -> Self:
        log_dir = self.dlc.log_dir and anchor(self.dlc.log_dir, folder)
        files = [anchor(pattern, folder) for pattern in self.files]
        dlc = self.dlc.model_copy(update={"log_dir": log_dir})
        return self.model_copy(update={"files": files, "dlc": dlc})

    @model_validator(mode="after")
    def _check_env(self) -> Self:
        for name, value in self.env.items():
            if _is_secret(name, value):
                raise ValueError(
                    f"env.{name} would be saved with the run. "
                    f'Set it in your shell, and write secrets = ["{name}"]'
                )
        return self


class LaunchJob(Section):
    """As much of a job as a back end reads. A user's own `command` needs no more."""

    out: str = Field(min_length=1)
    launch: LaunchConfig = Field(default_factory=LaunchConfig)
