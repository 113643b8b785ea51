"""The `Step` that computes."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haloq.native import Pages, Tensor, Type, row_bytes
from haloq.worker.layers.batch import Input, Tile, owners_of, starts_of
from haloq.worker.layers.mixture import Mixture, Routing
from haloq.worker.layers.model import Model
from haloq.worker.layers.ngram_tables import NgramReader, NgramTable
from haloq.worker.layers.state_map import Region
from haloq.worker.layers.step import Step


@dataclass(frozen=True)
class Loaded:
    """One block of a loaded model, or its head."""

    model: Model[Any]
    layer: int
    weights: Mapping[str, Tensor]
    regions: Mapping[str, Region]
    ngrams: NgramReader | None = None
    mixture: Mixture | None = None
    routed_index: int = 0  # the expert cache counts only the blocks that have experts
    keeps_inputs: bool = True


class TileStep(Step):
    def __init__(self, block: Loaded, rows: Tile | int, routing: Routing | None = None) -> None:
        """The head is given only a number of rows, since it needs to know nothing of them."""
        self._block, self._model, self._given, self._routing = block, block.model, rows, routing
        self._rows = rows if isinstance(rows, int) else rows.rows
        self.backend, self.weights, self._scratch = block.model.products, block.weights, block.model.scratch
        self.epsilon, self.packed = block.model.layout.norm_epsilon, block.model.packed_state
        self._inputs: dict[Input, Tensor] = {}
        self._scopes: list[int] = []

    def take(self, width: int, type: Type = Type.F32, more: int = 0) -> Tensor:
        return self._scratch.take(self._rows + (more and more * len(self._tile.parts)), width, type)

    def take_like(self, x: Tensor, width: int, type: Type = Type.F32) -> Tensor:
        return self._scratch.take(x.rows, width, type)

    def scope(self) -> AbstractContextManager[None]:
        """The step itself, since a pass enters hundreds."""
        return self

    def __enter__(self) -> None:
        self._scopes.append(self._scratch.used_bytes)

    def __exit__(self, *_: object) -> None:
        self._scratch.used_bytes = self._scopes.pop()
        self._inputs.clear()

    def input(self, function: Input, width: int = 1) -> Tensor:
        if not self._block.keeps_inputs:
            return self._model.input(self._tile, function)
        if function not in self._inputs:
            self._inputs[function] = self._model.input(self._tile, function)
        return self._inputs[function]

    def pages(self, name: str, owners: Input | None = None) -> Pages:
        fixed, offset, page_entries, width, type, _ = self._block.regions[name]
        tables = self._model.tables
        table = (
            self.input(tables.fixed).columns(fixed.start, fixed.stop) if fixed else self.input(tables.growing)
        )
        starts, own = self.input(starts_of), self.input(owners_of)
        return Pages(table, starts, self.input(owners) if owners else own, offset, page_entries, width, type)

    def first_entry(self, name: str) -> int:
        return self._block.regions[name].first

    def project_all(self, x: Tensor, *names: str) -> list[Tensor]:
        weights = [self.weights[name] for name in names]
        outs = [self._scratch.take(x.rows, weight.rows) for weight in weights]
        self.backend.matmuls(outs, x, weights)
        return outs

    def route(self, logits: Tensor, biases: Tensor | None, image_biases: Tensor | None = None) -> None:
        block, bias_rows = self._block, None
        assert block.mixture and self._routing
        if biases and image_biases and self._tile.has_image:
            of_text, biases = biases, self._scratch.take(2, biases.width)
            self.backend.copy([(biases.slice(0, 1), of_text), (biases.slice(1, 2), image_biases)])
            bias_rows = self.input(_in_image)
        block.mixture.route(self._routing, block.routed_index, self._tile, logits, biases, bias_rows)

    def route_to(self, experts: Tensor, logits: Tensor) -> None:
        block = self._block
        assert block.mixture and self._routing
        self.backend.copy([(self._tile.of(self._routing.ids), experts)])
        block.mixture.route(self._routing, block.routed_index, self._tile, logits, choose=False)

    def ngram_rows(self, table: NgramTable) -> Tensor:
        assert self._block.ngrams
        rows, width = self._block.ngrams.inputs[self._block.layer], table.row_width
        type = table.packed_type or Type[self._model.layout.tensors[table.name].type]
        if self._model.replayer.recording:
            stored = self._model.replayer.late_input(rows, self._rows * table.heads, row_bytes(type, width))
        else:
            stored = self._scratch.put(rows(self._tile))
        out = self.take(table.heads * width)
        self.backend.gather(out.reshape(width), stored.view(type, stored.rows, width), None)
        if (factor := self._block.ngrams.factors[table.name]) != 1:
            self.backend.scale(out, factor)
        return out

    def oversee(self, blocks: Tensor) -> None:
        self._model.oversee("entries", self._block.layer, self._tile, blocks)

    @property
    def _tile(self) -> Tile:
        assert isinstance(self._given, Tile)
        return self._given


def _in_image(tile: Tile) -> NDArray[np.int32]:
    return (tile.tokens < 0).astype(np.int32)
