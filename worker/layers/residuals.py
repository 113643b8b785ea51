"""The residual stream, or several side by side: how transforms read it and write back to it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from haloq.native import Tensor
from haloq.worker.files.layouts.base import TensorSpec
from haloq.worker.files.layouts.deepseek import STREAMS
from haloq.worker.layers.layer import Connection, Reader, Residual, specs
from haloq.worker.layers.step import Step


@dataclass(frozen=True)
class PreNorm(Connection):
    """One stream. A transform reads its norm, and adds to it."""

    width: int
    norm: str
    scale: float = 1.0  # of what is added

    def tensors(self) -> Iterator[TensorSpec]:
        yield TensorSpec(self.norm, (self.width,))

    def read(self, step: Step, x: Tensor, residual: Residual) -> None:
        step.backend.rms_norm(x, residual.streams, step.weights[self.norm], step.epsilon)

    def write(self, step: Step, residual: Residual, y: Tensor) -> None:
        step.backend.add(residual.streams, y, self.scale)


@dataclass(frozen=True)
class GatedReader(Reader):
    """The mean of the normed streams, each value under a gate of low rank."""

    width: int
    name: str
    streams: int
    rank: int

    def tensors(self) -> Iterator[TensorSpec]:
        name, whole = self.name, self.streams * self.width
        yield from specs(
            {f"{name}_norm": (whole,), f"{name}_down": (whole, self.rank), f"{name}_up": (self.rank, whole)}
        )

    def read(self, step: Step, x: Tensor, residual: Residual) -> None:
        normed = step.norm_streams(
            step.take(residual.streams.width), residual.streams, f"{self.name}_norm", self.streams
        )
        low = self._down(step, normed, residual)
        step.backend.sigmoid_gate(low, low)
        step.backend.blend_streams(x, normed, step.project(low, f"{self.name}_up"))

    def _down(self, step: Step, normed: Tensor, residual: Residual) -> Tensor:
        step.backend.scale(low := step.project(normed, f"{self.name}_down"), 1 / self.streams)
        return low


@dataclass(frozen=True)
class GatedStreams(GatedReader, Connection):
    """The output is added to each stream under a gate of its own."""

    @property
    def shares(self) -> int:
        return self.rank + self.streams

    def tensors(self) -> Iterator[TensorSpec]:
        yield from super().tensors()
        yield TensorSpec(f"{self.name}_inject", (self.streams * self.width, self.streams))

    def merges(self) -> Mapping[str, tuple[str, ...]]:
        return {f"{self.name}_down_inject": (f"{self.name}_down", f"{self.name}_inject")}

    def write(self, step: Step, residual: Residual, y: Tensor) -> None:
        step.backend.inject_streams(residual.streams, y, residual.shares.columns(self.rank, self.shares), 2)

    def _down(self, step: Step, normed: Tensor, residual: Residual) -> Tensor:
        outs = [residual.shares.columns(0, self.rank), residual.shares.columns(self.rank, self.shares)]
        step.backend.matmuls(
            outs, normed, [step.weights[f"{self.name}_{part}"] for part in ("down", "inject")]
        )
        step.backend.scale(residual.shares, 1 / self.streams)
        return outs[0]


@dataclass(frozen=True)
class SinkhornStreams(Connection):
    """Four streams, which each write also mixes by a doubly stochastic matrix."""

    width: int
    name: str
    rounds: int
    epsilon: float

    @property
    def shares(self) -> int:
        return STREAMS * (STREAMS + 2)

    def tensors(self) -> Iterator[TensorSpec]:
        yield from specs(
            {
                f"hc_{self.name}_fn": (STREAMS * self.width, self.shares),
                f"hc_{self.name}_base": (self.shares,),
                f"hc_{self.name}_scale": (3,),
                f"{self.name}_norm": (self.width,),
            }
        )

    def read(self, step: Step, x: Tensor, residual: Residual) -> None:
        self._weigh(step, residual)
        _read_streams(step, x, residual, f"{self.name}_norm")

    def write(self, step: Step, residual: Residual, y: Tensor) -> None:
        step.backend.write_streams(residual.streams, y, residual.shares)

    def _weigh(self, step: Step, residual: Residual) -> None:
        _weigh_streams(step, residual, f"hc_{self.name}", self.rounds, self.epsilon)


@dataclass(frozen=True)
class LaggingStreams(SinkhornStreams):
    """The streams are read with the shares of the connection before, so a wiring must carry them."""

    def read(self, step: Step, x: Tensor, residual: Residual) -> None:
        self.peek(step, x, residual)
        self._weigh(step, residual)

    def peek(self, step: Step, x: Tensor, residual: Residual) -> None:
        _read_streams(step, x, residual, f"{self.name}_norm")


@dataclass(frozen=True)
class StreamReader(Reader):
    """Reads four streams with the shares of the last connection."""

    norm: str

    def read(self, step: Step, x: Tensor, residual: Residual) -> None:
        _read_streams(step, x, residual, self.norm)


@dataclass(frozen=True)
class WeighingReader(Reader):
    """Reads four streams with shares of its own."""

    norm: str
    rounds: int
    epsilon: float

    def read(self, step: Step, x: Tensor, residual: Residual) -> None:
        own = Residual(residual.streams, step.take(STREAMS))
        _weigh_streams(step, own, "output_hc", self.rounds, self.epsilon)
        _read_streams(step, x, own, self.norm)


def _weigh_streams(step: Step, residual: Residual, name: str, rounds: int, epsilon: float) -> None:
    projection, base, scale = (step.weights[f"{name}_{part}"] for part in ("fn", "base", "scale"))
    streams, shares = residual
    step.backend.stream_weights(shares, streams, projection, base, scale, rounds, step.epsilon, epsilon)


def _read_streams(step: Step, x: Tensor, residual: Residual, norm: str) -> None:
    streams, shares = residual
    step.backend.read_streams(x, streams, shares.columns(0, STREAMS), step.weights[norm], step.epsilon)


@dataclass(frozen=True)
class MeanReader(Reader):
    """The norm of the streams' mean."""

    width: int
    norm: str

    def tensors(self) -> Iterator[TensorSpec]:
        yield TensorSpec(self.norm, (self.width,))

    def read(self, step: Step, x: Tensor, residual: Residual) -> None:
        streams = residual.streams
        step.backend.zero(x)
        for first in range(0, streams.width, self.width):
            step.backend.add(x, streams.columns(first, first + self.width), self.width / streams.width)
        step.norm(x, self.norm)
