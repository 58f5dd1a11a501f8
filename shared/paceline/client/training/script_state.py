"""All that a script's worker must have to go on from between two steps, in the form that a checkpoint holds.

The tensor `contents` comes first, and has everything but the other tensors' values.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import msgpack
import torch
import xxhash
from torch import nn

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.checkpoint.shard_file import Values
from paceline.client.training.batches import Batches
from paceline.client.training.embedding_tables import EmbeddingTables
from paceline.client.training.state_encoding import decode, encode
from paceline.client.training.state_loading import load_optimizer, numbers_of, refill, with_changes
from paceline.collective.group import Group
from paceline.collective.state_transfer import send_state
from paceline.config.tensor_spec import TensorSpec
from paceline.tables.dense.tensor_state import StateReader
from paceline.wire.messages.model import VALUE
from paceline.wire.messages.shards import Position
from paceline.wire.tensors import bytes_of, dtype_name

_CONTENTS = "contents"
_MODEL = "model/"


class StateSnapshot(NamedTuple):
    """Its tensors are the script's own, and change with the next step."""

    tensors: dict[str, torch.Tensor]
    specs: tuple[TensorSpec, ...]
    contents: bytes

    def values(self, names: Iterable[str], *, with_contents: bool) -> Iterator[Values]:
        if with_contents:
            yield Values(_CONTENTS, VALUE, "uint8", 0, memoryview(self.contents))
        for name in names:
            if self.tensors[name].numel():
                yield Values(
                    name, VALUE, dtype_name(self.tensors[name].dtype), 0, bytes_of(self.tensors[name])
                )

    def digests(self) -> dict[str, str]:
        """Of the tensors of each object."""
        digests: dict[str, xxhash.xxh3_64] = defaultdict(xxhash.xxh3_64)
        for name, tensor in self.tensors.items():
            digest = digests[name.partition("/")[0]]
            digest.update(name.encode())
            digest.update(bytes_of(tensor))
        return {name: each.hexdigest() for name, each in digests.items()}


class ScriptState:
    def __init__(self, objects: dict[str, Any], batches: Batches) -> None:
        """`objects` are the model and the script's other keywords."""
        for name, each in objects.items():
            if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
                raise InputError(
                    f"Training has no setting {name!r}, and this {type(each).__name__} has no state_dict and "
                    "load_state_dict. Keep plain values in training.state."
                )
            if isinstance(each, nn.parallel.DistributedDataParallel | nn.DataParallel):
                raise InputError(
                    f"Paceline averages the gradients itself; give it {name} without {type(each).__name__}"
                )
        self.objects = {name: getattr(each, "_orig_mod", each) for name, each in objects.items()}
        self.modules = [each for each in self.objects.values() if isinstance(each, nn.Module)]
        self.optimizers = [each for each in self.objects.values() if isinstance(each, torch.optim.Optimizer)]
        self.tables = EmbeddingTables(self.modules)
        self.batches = batches
        self.own: dict[str, Any] = {}
        """`training.state`."""
        self.position = Position()
        self.has_ended = False
        """Whether the script has left its loop by `break`."""
        self.unsaved_lines: list[Json] = []
        """Of the metrics, since the last checkpoint. A new main worker writes those that the last has not."""
        self.results: dict[str, dict[str, float | None]] = {}
        """Of the latest evaluation of each name."""
        self.trained: set[int] = set()
        """The places in `parameters` of those that have required a gradient so far."""

        self._declared: dict[str, Any] = {}

    def note_declared(self) -> None:
        """The settings with which the script has made its optimizers and schedulers. A fork's differ."""
        for name, each in self.objects.items():
            if each in self.optimizers:
                self._declared[name] = numbers_of({"param_groups": each.state_dict().get("param_groups")})
            elif isinstance(each, torch.optim.lr_scheduler.LRScheduler):
                self._declared[name] = numbers_of(each.state_dict())

    @property
    def device(self) -> torch.device:
        return next((each.device for each in self.objects["model"].parameters()), torch.device("cpu"))

    @cached_property
    def parameters(self) -> list[torch.Tensor]:
        """The model's and the optimizers'. Those of an averaged model or a teacher are not among them."""
        stepped = (each for one in self.optimizers for group in one.param_groups for each in group["params"])
        handles = {each.handle for each in self.tables.pendings}
        return [
            each
            for each in dict.fromkeys([*self.objects["model"].parameters(), *stepped])
            if each not in handles
        ]

    def capture(self, *, with_tables: bool = True) -> StateSnapshot:
        tensors: dict[str, torch.Tensor] = {}
        first_names: dict[tuple[object, ...], str] = {}
        exported = defaultdict(list)

        def keep(path: str, tensor: torch.Tensor) -> str:
            name = path if path not in tensors else f"{path}/{len(tensors)}"
            if path.startswith(_MODEL):  # A tied parameter is kept once.
                memory = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
                exported[name := first_names.setdefault(memory, name)].append(path.removeprefix(_MODEL))
            tensors[name] = tensor
            return name

        trees = {name: each.state_dict() for name, each in self.objects.items()}
        trees |= {"training.state": self.own, "optimizers' parameters": self._loose_parameters}
        rest = {
            "data": self.batches.state_dict(),
            "tables": self.tables.save() if with_tables else [],
            "declared": self._declared,
            "modes": [each.training for each in self._submodules()],
            "requires_grad": [each.requires_grad for each in self.parameters],
            "progress": (
                self.position.model_dump(),
                self.has_ended,
                self.unsaved_lines,
                self.results,
                self.trained,
            ),
        }
        encoded = {name: encode(tree, name, keep) for name, tree in trees.items()}, encode(rest, "", keep)
        specs = tuple(
            TensorSpec(
                name=name, dtype=dtype_name(each.dtype), shape=each.shape, saved_as=tuple(exported[name])
            )
            for name, each in tensors.items()
        )
        return StateSnapshot(
            tensors, specs, msgpack.packb([[(each.name, each.dtype, each.shape) for each in specs], *encoded])
        )

    def send(self, group: Group, receivers: list[int]) -> None:
        capture = self.capture()
        send_state(group, receivers, ([each] for each in capture.values(capture.tensors, with_contents=True)))

    @torch.no_grad()
    def restore(self, reader: StateReader) -> None:
        forms, encoded, encoded_rest = msgpack.unpackb(
            b"".join(each.data for each in reader.read(_CONTENTS, 0, sys.maxsize))
        )
        tensors = {name: _read(reader, name, dtype, shape) for name, dtype, shape in forms}
        trees = {name: decode(each, tensors, self.device) for name, each in encoded.items()}
        rest = decode(encoded_rest, tensors, self.device)
        groups = {each: each.param_groups for each in self.optimizers}
        for name, each in self.objects.items():
            tree = with_changes(trees[name], rest["declared"].get(name), self._declared.get(name))
            if each in self.optimizers:
                load_optimizer(each, groups[each], tree)
            else:
                each.load_state_dict(tree)
        for each in self.optimizers:
            each.param_groups = groups[each]
        for parameter, values in zip(self._loose_parameters, trees["optimizers' parameters"], strict=True):
            parameter.copy_(values)
        refill(self.own, trees["training.state"])
        self.batches.load_state_dict(rest["data"])
        self.tables.load(rest["tables"])
        for module, mode in zip(self._submodules(), rest["modes"], strict=True):
            module.training = mode
        for parameter, requires_grad in zip(self.parameters, rest["requires_grad"], strict=True):
            parameter.requires_grad = requires_grad
        position, self.has_ended, self.unsaved_lines, self.results, self.trained = rest["progress"]
        self.position = Position.model_validate(position)

    @property
    def _loose_parameters(self) -> list[torch.Tensor]:
        """Those that only an optimizer knows, such as a learned temperature."""
        within = {each for module in self.modules for each in module.parameters()}
        return [each for each in self.parameters if each not in within]

    def _submodules(self) -> Iterator[nn.Module]:
        return (each for module in self.modules for each in module.modules())


def _read(reader: StateReader, name: str, dtype: str, shape: list[int]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=getattr(torch, dtype))
    for values in reader.read(name, 0, tensor.numel()) if tensor.numel() else ():
        start = values.start * tensor.element_size()
        bytes_of(tensor)[start : start + len(values.data)] = values.data
    return tensor
