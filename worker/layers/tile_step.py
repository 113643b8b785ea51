"""The `Step` that computes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from haloq.native import Pages, Tensor, Type
from haloq.worker.layers.batch import Input, Tile, owners_of, starts_of
from haloq.worker.layers.mixture import Mixture, Routing
from haloq.worker.layers.model import Model
from haloq.worker.layers.ngrams import NgramReader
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


class TileStep(Step):
    def __init__(self, block: Loaded, rows: Tile | int, routing: Routing | None = None) -> None:
        """The head is given only a number of rows, since it needs to know nothing of them."""
        self._block, self._model, self._given, self._routing = block, block.model, rows, routing
        self._rows = rows if isinstance(rows, int) else rows.rows
        self.backend, self.weights, self.epsilon = (
            block.model.backend,
            block.weights,
            block.model.layout.norm_epsilon,
        )
        self._inputs: dict[Input, Tensor] = {}
        self._tables: dict[bool, Tensor] = {}  # by whether they are of the fixed pages

    def take(self, width: int, type: Type = Type.F32) -> Tensor:
        return self._model.scratch.take(self._rows, width, type)

    @contextmanager
    def scope(self) -> Iterator[None]:
        with self._model.scratch.scope():
            yield
        self._inputs.clear()
        self._tables.clear()

    def input(self, function: Input, width: int = 1) -> Tensor:
        if function not in self._inputs:
            self._inputs[function] = self._model.input(self._tile, function)
        return self._inputs[function]

    def pages(self, name: str) -> Pages:
        fixed, offset, page_entries, width, type, _ = self._block.regions[name]
        if bool(fixed) not in self._tables:
            model, tile = self._model, self._tile
            self._tables[bool(fixed)] = model.fixed_table(tile) if fixed else model.page_tables(tile)[0]
        table = self._tables[True].columns(fixed.start, fixed.stop) if fixed else self._tables[False]
        return Pages(table, self.input(starts_of), self.input(owners_of), offset, page_entries, width, type)

    def first_entry(self, name: str) -> int:
        return self._block.regions[name].first

    def project_all(self, x: Tensor, *names: str) -> list[Tensor]:
        return self._model.project_all(x, *(self.weights[name] for name in names))

    def route(self, logits: Tensor, biases: Tensor | None) -> None:
        assert self._block.mixture and self._routing
        self._block.mixture.route(self._routing, self._block.routed_index, self._tile, logits, biases)

    def ngram_rows(self, out: Tensor) -> None:
        reader = self._block.ngrams
        assert reader
        stored, width = self.input(reader), reader.table.row_width
        self._tile.inputs.pop(reader, None)  # too large to keep for a whole sweep
        self.backend.gather(out.reshape(width), stored.view(Type[reader.info.type], stored.rows, width), None)

    def oversee(self, blocks: Tensor) -> None:
        self._model.oversee("entries", self._block.layer, self._tile, blocks)

    @property
    def _tile(self) -> Tile:
        assert isinstance(self._given, Tile)
        return self._given
