"""What all layouts share, and how a layout's list of tensors is matched with a file."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple, Self

from haloq.worker.files.gguf import GgufFile, TensorInfo
from haloq.worker.files.tensor_types import WEIGHT_TYPES


class Role(Enum):
    DENSE = auto()  # loaded at the start
    EXPERTS = auto()  # goes through the expert cache
    DERIVED = auto()  # read once, to make weights that are no larger as F32
    ON_DISK = auto()  # read row by row
    UNUSED = auto()  # may be present, and changes nothing


@dataclass(frozen=True)
class TensorSpec:
    name: str  # the name in the file without ".weight"
    shape: tuple[int, ...]
    role: Role = Role.DENSE
    optional: bool = False
    only_type: str | None = None
    bare: bool = False  # the file adds no ".weight"

    @property
    def file_name(self) -> str:
        return self.name if self.bare or self.name.endswith(".bias") else f"{self.name}.weight"

    @property
    def types(self) -> tuple[str, ...]:
        if self.only_type:
            return (self.only_type,)
        return ("F32",) if len(self.shape) == 1 else WEIGHT_TYPES

    @property
    def takes_scale(self) -> bool:
        """The projections of hyper-connections do not, since they are inside a larger operation."""
        is_matrix = self.role in (Role.DENSE, Role.ON_DISK) and len(self.shape) == 2 and not self.only_type
        return self.role is Role.EXPERTS or (is_matrix and not self.name.endswith("_fn"))


class ExpertTensors(NamedTuple):
    """Expert e is the e-th of `expert_count` equal slices of each, which may lie apart."""

    gate: TensorInfo
    up: TensorInfo
    down: TensorInfo


@dataclass(frozen=True, kw_only=True)
class Layout(ABC):
    architecture: str
    vocabulary: int
    layers: int
    context_length: int
    width: int
    feed_forward_width: int  # of one expert, where there are experts
    expert_count: int  # 0 for a dense model
    experts_used: int
    norm_epsilon: float
    # Empty in a layout that only describes a model to be written.
    tensors: Mapping[str, TensorInfo] = field(default_factory=dict, repr=False)

    @abstractmethod
    def tensor_specs(self) -> Iterator[TensorSpec]:
        """Every tensor of such a model, in the order in which it is written."""

    @abstractmethod
    def faults(self) -> Iterator[str]:
        """The ways in which the sizes contradict each other or what the engine can run."""
        if self.experts_used > self.expert_count or (self.expert_count and not self.experts_used):
            yield f"a token cannot use {self.experts_used} of {self.expert_count} experts"

    @property
    def expert_layers(self) -> Sequence[int]:
        return range(self.layers if self.expert_count else 0)

    @cached_property
    def experts(self) -> Mapping[int, ExpertTensors]:
        """By their layer's place among `expert_layers`."""
        return {
            index: ExpertTensors(
                *(self.tensors[f"blk.{layer}.ffn_{part}_exps"] for part in ExpertTensors._fields)
            )
            for index, layer in enumerate(self.expert_layers)
        }

    @cached_property
    def dense(self) -> Mapping[str, TensorInfo]:
        """The tensors that are loaded, each once: a tied "output" is here only as "token_embd"."""
        loaded: dict[TensorInfo, str] = {}
        for spec in self.tensor_specs():
            if spec.role is Role.DENSE and spec.name in self.tensors:
                loaded.setdefault(self.tensors[spec.name], spec.name)
        return {name: tensor for tensor, name in loaded.items()}

    @cached_property
    def block_shapes(self) -> list[dict[str, tuple[int, ...]]]:
        """Of each block's tensors, by their names within it. Those of no block come last."""
        shapes: list[dict[str, tuple[int, ...]]] = [{} for _ in range(self.layers + 1)]
        for spec in self.tensor_specs():
            layer, name = spec.name.split(".", 2)[1:] if spec.name.startswith("blk.") else ("-1", spec.name)
            shapes[int(layer)][name] = spec.shape
        return shapes

    @property
    def derived_bytes(self) -> int:
        return sum(4 * math.prod(spec.shape) for spec in self.tensor_specs() if spec.role is Role.DERIVED)

    def with_tensors_of(self, gguf: GgufFile, offered: Mapping[str, TensorInfo]) -> Self:
        """Checks the sizes, and that `offered` holds this layout's tensors and no others."""
        for fault in self.faults():
            raise gguf.error(fault)
        left = dict(offered)
        tensors = {}
        for spec in self.tensor_specs():
            tensor = left.pop(spec.file_name, None)
            if spec.role is Role.UNUSED or (tensor is None and spec.optional):
                continue
            tensor = matching_tensor(gguf, tensor, spec.file_name, spec.shape, spec.types)
            tensors[spec.name] = with_scale(gguf, tensor, spec, left)
        refuse_tensors(gguf, left)
        tensors.setdefault("output", tensors["token_embd"])
        return replace(self, tensors=tensors)

    def expert_specs(self, layer: int) -> Iterator[TensorSpec]:
        inwards = (self.width, self.feed_forward_width, self.expert_count)
        outwards = (self.feed_forward_width, self.width, self.expert_count)
        for part, shape in zip(ExpertTensors._fields, (inwards, inwards, outwards), strict=True):
            yield TensorSpec(f"blk.{layer}.ffn_{part}_exps", shape, Role.EXPERTS)


@dataclass(frozen=True, kw_only=True)
class RotaryLayout(Layout):
    """Every layer has attention, with the same heads."""

    heads: int
    head_size: int
    rope_size: int  # how many values of a head are rotated
    rope_base: float

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.rope_size % 2 or self.rope_size > self.head_size:
            yield f"the rotary size {self.rope_size} must be even and at most the head size {self.head_size}"


def matching_tensor(
    gguf: GgufFile, tensor: TensorInfo | None, name: str, shape: tuple[int, ...], types: tuple[str, ...]
) -> TensorInfo:
    """`tensor` is what the file holds under `name`."""
    if tensor is None:
        raise gguf.error(f"the tensor {name} is missing")
    if _without_trailing_ones(tensor.shape) != _without_trailing_ones(shape):
        raise gguf.error(
            f"the tensor {name} has the shape {list(tensor.shape)}, "
            f"but the model's keys call for {list(shape)}"
        )
    if tensor.type not in types:
        raise gguf.error(
            f"the tensor {name} has the type {tensor.type}, which haloq does not run. "
            f"Use a file in which it is {' or '.join(types)}"
        )
    return replace(tensor, shape=shape)


def with_scale(
    gguf: GgufFile, tensor: TensorInfo, spec: TensorSpec, left: dict[str, TensorInfo]
) -> TensorInfo:
    """Takes a matrix's scales out of `left`. That of its inputs serves only to round them to four bits."""
    if not spec.takes_scale:
        return tensor
    left.pop(f"{spec.name}.input_scale", None)
    if not (scale := left.pop(f"{spec.name}.scale", None)):
        return tensor
    return replace(tensor, scale=matching_tensor(gguf, scale, scale.name, spec.shape[2:] or (1,), ("F32",)))


def refuse_tensors(gguf: GgufFile, unknown: Iterable[str]) -> None:
    for name in unknown:
        raise gguf.error(
            f"haloq does not implement the tensor {name} in a {gguf.architecture} model of these sizes, "
            "and ignoring it could change the answers"
        )


def _without_trailing_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    """llama.cpp's tools drop such axes when they rewrite a file."""
    while len(shape) > 1 and shape[-1] == 1:
        shape = shape[:-1]
    return shape
