"""The `[optimizer]` section: a torch.optim class with its arguments, a schedule, and clipping."""

import math
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from paceline.base.errors import InputError, suggest
from paceline.base.user_code import names_code
from paceline.base.values import Json
from paceline.config.lr_schedule import own_factor, scheduled_factor
from paceline.config.section import Section, spell
from paceline.config.tensor_spec import ELEMENT_WISE, TensorSpec

CLASSES = {**ELEMENT_WISE, "adafactor": "Adafactor", "muon": "Muon"}
_UNUSABLE = {"lbfgs": "it computes the loss again by itself", "sparseadam": "it takes sparse gradients"}

_FLAGS = (
    *("amsgrad", "capturable", "centered", "decoupled_weight_decay", "differentiable"),
    *("foreach", "fused", "maximize", "nesterov"),
)
_NUMBERS = (
    *("alpha", "beta2_decay", "d", "dampening", "eps", "initial_accumulator_value", "lambd", "lr"),
    *("lr_decay", "momentum", "momentum_decay", "ns_steps", "rho", "t0", "weight_decay"),
)
_LISTS = ("betas", "etas", "ns_coefficients", "step_sizes")
_SCHEDULES = ("constant", "cosine", "linear", "wsd")
_ONLY_MUON = ("momentum", "nesterov", "ns_steps", "ns_coefficients", "adjust_lr_fn")
_WORDS = ("name", "adjust_lr_fn")
ARGUMENTS = (*_FLAGS, *_NUMBERS, *_LISTS, *_WORDS)


def _class_name(name: object) -> str:
    if (lower := str(name).lower()) in _UNUSABLE:
        raise ValueError(f"{name} cannot be used, as {_UNUSABLE[lower]}. Choose from: {', '.join(CLASSES)}.")
    if lower not in CLASSES:
        own = 'Name a class of your own directly under [optimizer], as "my_file.py:MyOptimizer".'
        raise ValueError(f"unknown optimizer {name!r}. {suggest(lower, CLASSES)} {own}")
    return lower


def _check_argument(key: str, value: object) -> None:
    """torch takes "false" for true and true for 1. A key that is not known here is left to it."""
    if key in _FLAGS:
        wanted, is_right = "true or false", isinstance(value, bool)
    elif key in _LISTS or (key == "eps" and isinstance(value, list | tuple)):  # Adafactor's has two.
        wanted = "a list of numbers"
        is_right = isinstance(value, list | tuple) and all(each is None or _is_number(each) for each in value)
    elif key in _NUMBERS:
        wanted, is_right = "a number", _is_number(value)
    elif isinstance(value, str) and key not in _WORDS:
        raise ValueError(f"unknown key {key!r}. {suggest(key, {*ARGUMENTS, *OptimizerConfig.model_fields})}")
    else:
        return
    if not (is_right or value is None):
        raise ValueError(f"{key} should be {wanted}, not {spell(value)}")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _muon_or_adamw(arguments: Json, tensor: TensorSpec) -> Json:
    """Muon's updates are scaled to the size of AdamW's, so that one learning rate suits both."""
    if not tensor.is_hidden_matrix:
        return {"name": "adamw"} | {key: each for key, each in arguments.items() if key not in _ONLY_MUON}
    own = {key: each for key, each in arguments.items() if key not in ("betas", "eps", "fused", "amsgrad")}
    return {"adjust_lr_fn": "match_rms_adamw"} | own


class ParameterGroup(Section):
    """Other optimizer arguments for the parameters whose names match a pattern."""

    model_config = ConfigDict(extra="allow")

    match: str


class OptimizerConfig(Section):
    """Any other key is an argument of the class or, if it is a table, sets one of a recipe's optimizers."""

    model_config = ConfigDict(extra="allow")

    name: str = "adamw"
    schedule: str = "constant"
    warmup_steps: NonNegativeInt = 0
    decay_steps: PositiveInt | None = None
    """The step at which the decay ends, counted from the start of the run."""
    decay_tokens: PositiveInt | None = None
    """The same in tokens."""
    decay_start: NonNegativeInt | None = None
    """Under "wsd", the step after which the decay begins."""
    min_lr_ratio: float = Field(default=0.0, ge=0, le=1)
    clip_norm: PositiveFloat | None = None
    groups: list[ParameterGroup] = Field(default_factory=list)

    @property
    def short_name(self) -> str:
        """Without the folder of a user's class, which differs between machines."""
        return Path(self.name).name

    def arguments(self, tensor: TensorSpec) -> Json:
        """One parameter's arguments. The section's yield to the recipe's, its optimizer's, and the groups'.

        Whichever of these names another class leaves all earlier arguments behind, but `lr`.
        """
        matching = (each.model_extra or {} for each in self.groups if fnmatchcase(tensor.name, each.match))
        arguments = self._own
        layers = [tensor.optimizer, self._named.get(tensor.owner, {}), *matching]
        for layer in layers:
            if (name := str(layer.get("name", "")).lower()) not in ("", arguments.get("name", self.name)):
                arguments = {"name": name} | ({"lr": arguments["lr"]} if "lr" in arguments else {})
            elif name == self.name == "muon":  # Saying it again must not change the size of the update.
                arguments = {"adjust_lr_fn": "match_rms_adamw"} | arguments
            arguments |= {key: value for key, value in layer.items() if key != "name"}
        if self.name == "muon" and not any("name" in layer for layer in layers):
            arguments = _muon_or_adamw(arguments, tensor)
        if arguments.get("name", self.name) == "rprop" and not arguments.get("weight_decay"):
            arguments.pop("weight_decay", None)  # It has none, and recipes turn it off for norms and biases.
        is_whole = arguments.get("name", self.name) not in ELEMENT_WISE  # A tensor's spec must show that.
        return {"name": self.short_name} | arguments if is_whole else arguments

    def configure(self, tensors: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
        """A recipe's tensors, the trained ones with all of their arguments."""
        trained = {tensor.name: tensor.owner for tensor in tensors if tensor.role == "trained"}
        for group in self.groups:
            if not any(fnmatchcase(name, group.match) for name in trained):
                raise InputError(
                    f"optimizer.groups: {group.match!r} matches no trained parameter. "
                    f"They have names such as {min(trained, default='')!r} and {max(trained, default='')!r}."
                )
        for name in sorted(self._named.keys() - trained.values()):
            choice = suggest(name, set(trained.values()))
            raise InputError(f"optimizer.{name}: no trained parameter belongs to such an optimizer. {choice}")
        return tuple(
            tensor.model_copy(update={"optimizer": self.arguments(tensor)})
            if tensor.role == "trained"
            else tensor
            for tensor in tensors
        )

    def lr_factor(self, step: int, tokens: int = 0) -> float:
        """What the learning rate is multiplied by in a step that follows so many tokens. The first is 1."""
        end: float | None = self.decay_steps
        if self.decay_tokens:  # As many steps as that takes at the run's pace so far.
            end = self.decay_tokens * (step - 1) / tokens if tokens else self.decay_tokens
        if names_code(self.schedule):
            warm_up = scheduled_factor("constant", step, warmup_steps=self.warmup_steps)
            return warm_up * own_factor(self.schedule, step, math.ceil(end or 0))
        return scheduled_factor(
            self.schedule,
            step,
            warmup_steps=self.warmup_steps,
            decay_steps=end,
            decay_start=self.decay_start,
            min_lr_ratio=self.min_lr_ratio,
        )

    @property
    def lacks_length(self) -> bool:
        return self.schedule != "constant" and not (self.decay_steps or self.decay_tokens)

    @property
    def last_useful_step(self) -> int | None:
        """If the learning rate decays to 0, the last step that has any."""
        return max(self.decay_steps, self.warmup_steps + 1) if self.decay_steps and self._ends_at_0 else None

    @property
    def useful_tokens(self) -> int | None:
        return self.decay_tokens if self._ends_at_0 else None

    @property
    def _ends_at_0(self) -> bool:
        return not (self.min_lr_ratio or names_code(self.schedule))

    def clip_scale(self, norm: float) -> float:
        """What the gradient is multiplied by, as in torch.nn.utils.clip_grad_norm_."""
        return min(self.clip_norm / (norm + 1e-6), 1.0) if self.clip_norm else 1.0

    @property
    def _own(self) -> Json:
        return {key: value for key, value in (self.model_extra or {}).items() if key not in self._named}

    @property
    def _named(self) -> dict[str, Json]:
        return {key: value for key, value in (self.model_extra or {}).items() if isinstance(value, dict)}

    @property
    def _layers(self) -> list[Json]:
        return [*self._named.values(), *(group.model_extra or {} for group in self.groups)]

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        return name if names_code(name) else _class_name(name)

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        for layer in self._layers:
            if "name" in layer:
                _class_name(layer["name"])
            for key in sorted(layer.keys() & type(self).model_fields.keys() - {"name"}):
                raise ValueError(f"{key} holds for all parameters; set it directly under [optimizer]")
        for layer in (self._own, *self._layers):
            for key, value in layer.items() if "name" in layer or not names_code(self.name) else ():
                _check_argument(key, value)
        return self

    @model_validator(mode="after")
    def _check_decay(self) -> Self:
        if self.schedule not in _SCHEDULES and not names_code(self.schedule):
            own = 'Name a function of your own as "my_file.py:my_schedule".'
            raise ValueError(
                f"unknown schedule {self.schedule!r}. {suggest(self.schedule, _SCHEDULES)} {own}"
            )
        if self.schedule == "constant" and (self.decay_steps or self.decay_tokens or self.min_lr_ratio):
            raise ValueError('decay_steps and min_lr_ratio need schedule = "cosine", "linear" or "wsd"')
        if names_code(self.schedule) and self.min_lr_ratio:
            raise ValueError("a schedule of your own has no min_lr_ratio; put it into the function")
        if self.decay_steps and self.decay_tokens:
            raise ValueError("decay_steps and decay_tokens are both set; keep one")
        if self.decay_start is not None and self.schedule != "wsd":
            raise ValueError('decay_start goes with schedule = "wsd"')
        if (self.decay_start or 0) >= (self.decay_steps or math.inf):
            raise ValueError(f"decay_start must come before the decay ends, at step {self.decay_steps}")
        return self
