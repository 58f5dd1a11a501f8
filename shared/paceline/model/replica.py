"""A trainer's copy of the model, and the running of its recipe. It belongs to one thread.

A batch's result is a pure function of the weights, the buffers, the batch and its number, which seeds the
random state.
"""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from paceline.base.errors import InputError
from paceline.base.scratch_folder import scratch_folder
from paceline.checkpoint.weights_file import WEIGHTS_FILE
from paceline.config.job import TrainerJob
from paceline.config.lr_schedule import allow_own_schedule
from paceline.config.train import TrainConfig
from paceline.model.description import describe, named_tensors, sources_of
from paceline.model.determinism import batch_seed, seed_everything, use_deterministic_kernels
from paceline.model.evaluation import checked_figures, evaluate, weigh
from paceline.model.load import build_model, load_recipe
from paceline.model.objective import Losses, Objective
from paceline.model.placement import Placement
from paceline.model.recipe import Batch
from paceline.model.samples import as_file
from paceline.model.sparse_tables import ReadRows
from paceline.tables.dense.fingerprint import Fingerprint
from paceline.tables.dense.layout import lay_out
from paceline.tables.dense.optimizers import allow_own_classes
from paceline.tables.dense.portable_sqrt import use_portable_sqrt
from paceline.tables.dense.tensor_state import TensorState
from paceline.tables.dense.views import view
from paceline.wire.messages.training import Figures, JobPlan, Sample, Task

Parts = Sequence[Mapping[str, NDArray[Any]]]
"""A batch, in its micro-batches."""

CHANGES_PARAMETERS = (
    "the recipe changes parameters in place, which only the optimizer may do. "
    "Compute the changed values instead, or keep them in a buffer."
)


class MicroBatch(NamedTuple):
    batch: Batch
    weight: float


def _backward(objective: torch.Tensor, is_last: bool) -> None:
    objective.backward()


class Replica:
    def __init__(self, job: TrainerJob, on_disk: bool = False, *, classes: Sequence[str] = ()) -> None:
        """`classes` are those that the run has pinned, where the data may be gone."""
        self._seed = job.seed
        allow_own_classes(job.optimizer_files)
        if schedule := job.code_beside_recipe.get("optimizer.schedule"):
            allow_own_schedule(schedule)
        self.recipe = load_recipe(job)
        self.recipe._classes = self.recipe._classes or list(classes)
        self._take_model(build_model(self.recipe, job.seed, on_disk=on_disk))
        self.sources = sources_of(job)
        self.description = describe(job, self.recipe, self.model, self.sources)
        self.layout = lay_out(self.description.tensors)
        self._has_first_values, self._is_sharded = True, False

    def _take_model(self, model: torch.nn.Module) -> None:
        self.model = model
        # Modules that `build` left in eval mode stay so, unless it left the whole model that way.
        modules = self.model.modules() if self.model.training else self.model.train().modules()
        self._modes = [(module, module.training) for module in modules]

    def prepare(self, train: TrainConfig) -> None:
        """Before any batch. FSDP moves the parameters to the device itself, a part at a time."""
        torch.set_num_threads(train.threads or 1)
        self.placement = Placement.of(train.device, train.precision)
        self.is_audited = train.is_audited
        use_portable_sqrt()
        if train.promises_same_bits:
            use_deterministic_kernels(self.placement.device)
        for tensor in named_tensors(self.model).values():
            tensor.data = tensor.data.contiguous()
        self._is_sharded = train.shards_the_model
        if self._is_sharded:
            for tensor in (*self.model.buffers(), *(each for each in self._parameters if not each.numel())):
                tensor.data = tensor.data.to(self.placement.device)
        else:
            self.model.to(self.placement.device)
        for module in self.model.modules():
            if isinstance(module, torch.nn.RNNBase):  # It is flat now, and each call would move its weights.
                module.flatten_parameters = lambda: None  # type: ignore[method-assign]
        self.objective = Objective(self.recipe, self.model, self.placement, compile=train.compile)

    def write_first_values(self, memory: memoryview) -> None:
        model = self.model if self._has_first_values else build_model(self.recipe, self._seed)
        tensors = named_tensors(model)
        for piece in self.layout.pieces:
            view(memory, piece).copy_(tensors[piece.tensor.name].detach().reshape(-1))

    def forget_first_values(self) -> None:
        self._has_first_values = False

    def tensor_state(self, plan: JobPlan | None = None) -> TensorState:
        """The whole model, with the plan's optimizers if there is one."""
        specs = plan.optimizer.configure(self.description.tensors) if plan else self.description.tensors
        tensors = named_tensors(self.model)
        pieces = ((piece, tensors[piece.tensor.name]) for piece in lay_out(specs).pieces)
        return TensorState(plan.optimizer.name if plan else None, pieces)

    def begin(self, task: Task, offset: int, read: ReadRows | None) -> None:
        """Before each of a task's batches."""
        kind = "train" if task.kind == "audit" else task.kind
        self.open(read, training=kind == "train")
        self.objective.loss_scale = task.loss_scale
        # A task's batches are those of one step in `allreduce` mode, and of one each in `geo` mode.
        self.recipe._step = task.step + (kind == "train") + (0 if task.total else offset)
        seed_everything(batch_seed(self._seed, kind, task.number + offset * task.stride))

    def micro_batches(self, parts: Parts) -> list[MicroBatch]:
        batches = ({name: torch.from_numpy(array) for name, array in part.items()} for part in parts)
        return [MicroBatch(batch, weigh(self.recipe, batch)) for batch in batches]

    def learn(self, parts: Parts, backward: Callable[[torch.Tensor, bool], None] = _backward) -> Figures:
        """Add the gradient of a batch's mean loss to the parameters'. `backward` is told of the last pass."""
        micros, losses = self.micro_batches(parts), []
        counted, total = [each for each in micros if each.weight], sum(each.weight for each in micros)
        with self.refusing_parameter_writes():
            for micro in counted:
                self.recipe._logged = {}
                objective, named = self.objective(micro.batch, micro.weight / total)
                backward(objective, micro is counted[-1])
                losses.append(checked_figures(self.recipe._logged, named) | named)
        return _figures_of(micros, losses)

    def with_fingerprint(self, figures: Figures, gradients: Fingerprint) -> Figures:
        """Right after `learn`. It adds the losses, the buffers and the gradients of sparse tables."""
        for name, buffer in self.model.named_buffers():
            gradients.add(name, buffer)
        for name, rows in self.recipe.tables.gradients().items():
            gradients.add(name, torch.from_numpy(rows.values))
        return figures.model_copy(update={"fingerprint": gradients.hexdigest(figures.weight, figures.values)})

    def with_finiteness(self, figures: Figures, gradients: Iterable[torch.Tensor]) -> Figures:
        sparse = (torch.from_numpy(rows.values) for rows in self.recipe.tables.gradients().values())
        is_finite = all(each.isfinite().all() for each in (*gradients, *sparse))
        return figures.model_copy(update={"is_gradient_finite": is_finite})

    def with_first_values(self, train: TrainConfig) -> "Replica":
        """A second model of the same recipe."""
        twin = copy.copy(self)
        vars(twin).pop("_parameters", None)
        twin._take_model(build_model(self.recipe, self._seed))
        twin.prepare(train)
        return twin

    def validate(self, task: Task, batches: Sequence[Parts]) -> tuple[tuple[Figures, ...], Sample | None]:
        """A validation batch's figures, or a sample."""
        with self.refusing_parameter_writes():
            if task.kind == "sample":
                return (), self.preview()
            return tuple(self.evaluate(each.batch) for each in self.micro_batches(batches[0])), None

    @contextmanager
    def with_values(self, values: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """These stand in for the parameters of their names."""
        own = {name: self.model.get_parameter(name).data for name in values}
        try:
            for name, each in values.items():
                self.model.get_parameter(name).data = each
            yield
        finally:
            for name, each in own.items():
                self.model.get_parameter(name).data = each

    def evaluate(self, batch: Batch) -> Figures:
        with self.placement.autocast():
            return evaluate(self.recipe, self.model, self.placement.move(batch))

    @torch.no_grad()
    def preview(self) -> Sample | None:
        with self.placement.autocast():
            sample = self.recipe.preview(self.model)
        return None if sample is None else as_file(sample)

    def export(self, read: ReadRows) -> dict[str, bytes]:
        """The recipe's files. The weights are among them only if they need another form than their own."""
        self.open(read, training=False)
        seed_everything(self._seed)
        with scratch_folder() as folder:
            converted = self.recipe._convert_weights(self.model)  # Before `export` may change the model.
            self.recipe.export(self.model, folder)
            (folder / WEIGHTS_FILE).unlink(missing_ok=True)
            paths = sorted(filter(Path.is_file, folder.rglob("*")))
            files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        return files | ({WEIGHTS_FILE: converted} if converted else {})

    @contextmanager
    def refusing_parameter_writes(self) -> Iterator[None]:
        """It notices a parameter that is given other memory, or written to other than through `.data`."""

        def versions() -> list[tuple[int, int]]:
            return [(0 if self._is_sharded else each.data_ptr(), each._version) for each in self._parameters]

        before = versions()
        yield
        if before != versions():
            raise InputError(CHANGES_PARAMETERS)

    @cached_property
    def _parameters(self) -> list[torch.nn.Parameter]:
        """Once the model is on its device."""
        return list(self.model.parameters())

    def open(self, read: ReadRows | None, *, training: bool) -> None:
        self.recipe.tables.open(read)
        self.model.train(training)
        for module, mode in self._modes if training else ():
            module.training = mode


def _figures_of(micros: Sequence[MicroBatch], losses: Sequence[Losses]) -> Figures:
    """A training batch's, from the losses of those of its micro-batches that have a weight."""
    total, values = sum(micro.weight for micro in micros), {"loss": 0.0}
    for micro, named in zip((each for each in micros if each.weight), losses, strict=True):
        for name, loss in named.items():
            values[name] = values.get(name, 0.0) + loss.item() * (micro.weight / total)
    values = {name: each for name, each in values.items() if name.endswith("loss") or math.isfinite(each)}
    masks = (micro.batch["attention_mask"] for micro in micros if "attention_mask" in micro.batch)
    return Figures(weight=total, values=values, tokens=sum(int(mask.sum()) for mask in masks))
