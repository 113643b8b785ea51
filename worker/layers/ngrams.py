"""Layers that add the rows of an n-gram table to the streams."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from haloq.native import Tensor
from haloq.worker.files.layouts.base import TensorSpec
from haloq.worker.layers.convolution import Convolution
from haloq.worker.layers.layer import Floats, Layer, specs
from haloq.worker.layers.ngram_tables import NgramTable
from haloq.worker.layers.step import Step


@dataclass(frozen=True, kw_only=True)
class NgramLayer(Layer, ABC):
    """The rows give each stream a key, and all one value. It is added as far as key and stream match."""

    table: NgramTable

    @abstractmethod
    def __call__(self, step: Step, streams: Tensor) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Engram(NgramLayer):
    """DeepSeek's."""

    factors: tuple[str, ...]  # the weights of the query's norm and of the key's, or their product

    def derive(self, read: Callable[[str], Floats]) -> Mapping[str, Floats]:
        query, *key = map(read, self.factors)
        return {"engram query norm": query, "engram key norm": key[0] if key else np.ones_like(query)}

    def __call__(self, step: Step, streams: Tensor) -> None:
        memory, w = step.project(step.ngram_rows(self.table), "engram_kv"), step.weights
        step.backend.engram_gate(streams, memory, w["engram query norm"], w["engram key norm"], step.epsilon)


@dataclass(frozen=True, kw_only=True)
class Ngrams(NgramLayer):
    """Qwen's, which also adds a convolution of that."""

    width: int
    streams: int
    taps: int

    def parts(self) -> tuple[Layer | None, ...]:
        return (self._convolution,)

    def tensors(self) -> Iterator[TensorSpec]:
        inputs, whole = self.table.heads * self.table.row_width, self.streams * self.width
        yield from specs({"ple_key": (inputs, whole), "ple_value": (inputs, self.width)})
        yield from specs({f"ple_norm_{part}": (whole,) for part in ("key", "query", "conv")})

    def __call__(self, step: Step, streams: Tensor) -> None:
        backend, count = step.backend, self.streams
        keys, value = step.project_all(step.ngram_rows(self.table), "ple_key", "ple_value")
        queries = step.norm_streams(step.take(streams.width), streams, "ple_norm_query", count)
        backend.match_streams(
            gates := step.take(count), queries, step.norm_streams(keys, keys, "ple_norm_key", count)
        )
        backend.inject_streams(gated := step.zeros(streams.width), value, gates, 1)
        backend.add(streams, gated, 1)
        backend.add(
            streams, self._convolution(step, step.norm_streams(gated, gated, "ple_norm_conv", count)), 1
        )

    @property
    def _convolution(self) -> Convolution:
        return Convolution(
            ("ple_conv1d",), (self.taps, self.streams * self.width), len(self.table.multipliers)
        )
