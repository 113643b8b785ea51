"""What the synthetic models of all families share. The gains let every step move the logits."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from numpy.typing import NDArray

from haloq.worker.files.layouts import Layout
from haloq.worker.files.layouts.base import Role, TensorSpec
from haloq.worker.files.layouts.deepseek_dialects import Dialect
from haloq.worker.files.random_blocks import generator_for, random_values

Sizes = dict[str, Any]

# The deviation of a matrix's outputs for inputs of deviation 1. Others have 1.
GAINS = {
    "output": 2.0,
    "attn_q": 1.5,
    "ffn_gate_inp": 1.5,
    **{f"ffn_{part}{kind}": 1.5 for part in ("gate", "up") for kind in ("", "_exps", "_shexp")},
    "ffn_down": 0.4,
    "ffn_down_exps": 0.4,
    "ffn_down_shexp": 0.2,
}
# The mean and deviation of tensors that are no matrix, by the end of their names.
SPREADS = {"_norm": (1.0, 0.2), "token_embd": (0.0, 1.0)}


def short_name(name: str) -> str:
    """A tensor's name without its layer."""
    return name.split(".", 2)[2] if name.startswith("blk.") else name


class Family(ABC):
    """One model of a family. A tensor's values depend only on the seed, its name, its shape and its type."""

    presets: ClassVar[Mapping[str, Mapping[str, Sizes]]]  # by architecture, then by name
    gains: ClassVar[Mapping[str, float]] = GAINS
    spreads: ClassVar[Mapping[str, tuple[float, float]]] = SPREADS
    # The matrices that a sparse file holds, so that its tokens still go to different experts.
    never_holes: ClassVar[tuple[str, ...]] = ("token_embd", "ffn_gate_inp")
    layout: Layout

    @abstractmethod
    def __init__(self, sizes: Sizes, dialect: Dialect) -> None:
        """`sizes` are a preset, with its architecture and any changes."""

    @abstractmethod
    def metadata(self) -> dict[str, Any]:
        """All keys of the file, with those of the tokenizer."""

    def tensor_specs(self) -> Iterator[TensorSpec]:
        return (spec for spec in self.layout.tensor_specs() if spec.role is not Role.UNUSED)

    def usual_type(self, name: str, weight_type: str | None) -> str:
        """Of a matrix, by its short name."""
        return "F32" if name == "ffn_gate_inp" else weight_type or "Q8_0"

    def chunks(self, spec: TensorSpec, type_name: str, seed: int) -> Iterator[NDArray[Any]]:
        mean, deviation = self.spread(short_name(spec.name), spec.shape[0])
        return random_values(
            generator_for(seed, spec.name), type_name, math.prod(spec.shape), deviation, mean
        )

    def spread(self, name: str, inputs: int) -> tuple[float, float]:
        """The mean and the deviation of a tensor's values."""
        for ending, spread in self.spreads.items():
            if name.endswith(ending):
                return spread
        return 0.0, self.gain(name) / math.sqrt(inputs)

    def gain(self, name: str) -> float:
        return self.gains.get(name, 1.0)
