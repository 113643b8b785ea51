"""What every model family has in common: a pass over a batch, layer by layer, and the tools for it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from haloq.native import Backend, Tensor, Type
from haloq.worker.files.layouts import Layout
from haloq.worker.files.values import read_scales
from haloq.worker.layers.batch import TILE_ROWS, Batch, Chunk, Input, Tile
from haloq.worker.layers.expert_table import ExpertTable, expert_table_bytes
from haloq.worker.layers.page_tables import PageTables
from haloq.worker.layers.passes import AllCancelledError, Pass
from haloq.worker.layers.replay import Replayer, input_bytes
from haloq.worker.layers.scales import ScalingBackend
from haloq.worker.layers.scratch import Scratch
from haloq.worker.layers.vision.inputs import ImageInputs
from haloq.worker.memory.counters import Counters
from haloq.worker.memory.experts.cache import ExpertCache
from haloq.worker.memory.needs import StateShape
from haloq.worker.memory.pages import PageMemory

L = TypeVar("L", bound=Layout)
Logits = Iterator[tuple[Tile, Tensor]]
Chosen = Literal["experts", "entries"]
# Sees a layer's choices for rows at some positions, and returns those to use. For tests and routing traces.
Overseer = Callable[[Chosen, int, NDArray[np.int32], NDArray[np.int32]], NDArray[np.int32]]

LOGIT_ROWS = 32


@dataclass(frozen=True)
class Resources:
    backend: Backend
    weights: dict[str, Tensor]
    scratch: Scratch
    pages: PageMemory
    experts: ExpertCache | None
    counters: Counters
    packed_state: bool
    images: ImageInputs | None = None
    tile_rows: int = TILE_ROWS


@dataclass(frozen=True)
class _TokenIds:
    copies: int

    def __call__(self, tile: Tile) -> NDArray[np.int32]:
        return np.maximum(tile.tokens, 0).repeat(self.copies)


class Model(ABC, Generic[L]):
    """A family says what it needs from its layout alone, and then computes with what it was given."""

    # How far before `first_needed` a state may lack what a shorter prefix needs. 0 if it never does.
    pruning_reach = 0
    # Whether a decode step may be recorded once and replayed: its values reach the back end only through
    # `input`, and its operations depend only on the number of rows.
    replayable = False

    def __init__(self, layout: L, resources: Resources) -> None:
        self.layout = layout
        self.overseer: Overseer | None = None
        self.pruning = True  # changes no bit; benchmarks turn it off to show what it saves
        self.backend, self.scratch, self.pages = resources.backend, resources.scratch, resources.pages
        self.weights, self.images = resources.weights, resources.images
        scaled = {name: info for name, info in layout.dense.items() if info.scale}
        factors = {self.weights[name].address: read_scales(info).item() for name, info in scaled.items()}
        # For whatever reads dense weights.
        self.products = cast(Backend, ScalingBackend(self.backend, factors)) if factors else self.backend
        self.blocks: list[dict[str, Tensor]] = [{} for _ in range(layout.layers)]
        for name, tensor in resources.weights.items():
            if name.startswith("blk."):
                _, layer, part = name.split(".", 2)
                self.blocks[int(layer)][part] = tensor
        self.state_shape = self.shape_of_state(layout, resources.packed_state)
        self.replayer = Replayer(self.backend, self.scratch)
        self.expert_table = resources.experts and ExpertTable(
            self.backend, self.scratch, layout, resources.experts
        )
        self.tables = PageTables(self.pages, self.state_shape)
        self._disk_bytes_for_a_row = self.disk_bytes_for_a_row(layout)
        self.tile_rows, self.packed_state = resources.tile_rows, resources.packed_state

    @staticmethod
    @abstractmethod
    def shape_of_state(layout: L, packed: bool) -> StateShape: ...

    @staticmethod
    @abstractmethod
    def scratch_bytes(layout: L, packed: bool, tokens: int, sequences: int, context: int) -> int:
        """The most that `run_layers` takes, besides `common_scratch_bytes`."""

    @staticmethod
    def host_bytes(layout: L, tokens: int, tile_rows: int) -> int:
        """What a pass holds outside the back end, besides its logits."""
        return 0

    @staticmethod
    def disk_bytes_for_a_row(layout: L) -> int:
        """What each token takes from n-gram tables."""
        return 0

    @abstractmethod
    def run_layers(self, run: Pass) -> list[Tensor]:
        """Returns the carried tensors that `logits` takes."""

    @abstractmethod
    def logits(self, *residual: Tensor) -> Tensor:
        """May overwrite its inputs."""

    def forward(
        self, chunks: Iterable[Chunk], is_sweep: bool, on_progress: Callable[[float], None]
    ) -> Logits:
        """Brings each chunk into its state, then yields the logits that are wanted, in order.

        They lie in scratch until the next are asked for. Between tiles, `on_progress` hears the share
        that is done. It may cancel chunks, whose states are then of no use.
        """
        batch = Batch.of(chunks, self.tile_rows)
        with self.scratch.scope(), suppress(AllCancelledError):
            if not is_sweep and self._replays(batch):
                yield batch.tiles[0], self._replay(batch, on_progress)
            else:
                run = Pass(self.backend, self.scratch, batch, is_sweep, on_progress)
                residual = self.run_layers(run)
                for tile in run.batch.with_logits().cut(LOGIT_ROWS):
                    with self.scratch.scope():
                        yield tile, self.logits(*(run.gather(tile, x) for x in residual))
        if self.expert_table:
            self.expert_table.count_step(is_sweep)

    def step_shape(self, tile: Tile) -> Hashable:
        """All that decides a decode step's operations, besides its rows and the width of its page table."""
        return None

    def _replays(self, batch: Batch) -> bool:
        if not self.replayable or self.overseer or len(batch.tiles) != 1:
            return False
        tile = batch.tiles[0]
        wanted = all(max(p.chunk.first_logit, p.chunk.first_needed) <= p.start for p in tile.parts)
        return wanted and tile.one_row_each and not tile.has_image

    def _replay(self, batch: Batch, on_progress: Callable[[float], None]) -> Tensor:
        def step() -> Tensor:
            run = Pass(self.backend, self.scratch, batch, False, lambda _: None)
            return self.logits(*(x.slice(0, tile.rows) for x in self.run_layers(run)))

        on_progress(0.0)
        tile = batch.tiles[0]
        pages, resident = self.tables.width(tile), self.expert_table and self.expert_table.complete()
        shape = tile.rows, pages, resident, self.step_shape(tile)
        room = input_bytes(tile.rows, pages + self.state_shape.fixed_pages, self._disk_bytes_for_a_row)
        # A GPU that has every expert is started first. Otherwise the host itself is busy in the first blocks.
        runs_alone = self.backend.name != "cpu" and resident is not False
        with self.reading([] if runs_alone else [tile]):
            return self.replayer.run(shape, tile, room, step, lambda: on_progress(0.0))

    def reading(self, tiles: list[Tile]) -> AbstractContextManager[None]:
        """Meanwhile, what these tiles take from the disk is read ahead."""
        return nullcontext()

    def embed(self, out: Tensor, run: Pass) -> None:
        """Fills each row with as many copies of its token's or image's vector as it has room for."""
        table = self.weights["token_embd"]
        for tile in run.batch.tiles:
            with self.scratch.scope():
                ids = self.input(tile, _TokenIds(out.width // table.width))
                self.products.gather(tile.of(out).reshape(table.width), table, ids)
        if self.images:
            self.images.fill(out, run.batch, run.report_progress)

    def constant(self, array: NDArray[np.float32]) -> Tensor:
        """A small matrix that is derived at load."""
        tensor = self.backend.allocate(array.nbytes).view(Type.F32, *array.shape)
        self.backend.upload(tensor, array)
        return tensor

    def input(self, tile: Tile, function: Input) -> Tensor:
        """`function(tile)` on the back end, until the current scope ends. It is computed once for a tile."""
        if self.replayer.recording:
            return self.replayer.input(tile, function)
        if function not in tile.inputs:
            tile.inputs[function] = function(tile)
        return self.scratch.put(tile.inputs[function])

    def oversee(self, kind: Chosen, layer: int, tile: Tile, chosen: Tensor) -> bool:
        """Whether the choices may have been changed."""
        if self.overseer:
            used = self.overseer(kind, layer, tile.positions, self.backend.download(chosen))
            self.backend.upload(chosen, used.astype(np.int32))
        return self.overseer is not None


def common_host_bytes(layout: Layout) -> int:
    """One block of logits is downloaded while the one before may still be held."""
    return 2 * LOGIT_ROWS * layout.vocabulary * 4


def common_scratch_bytes(
    layout: Layout, shape: StateShape, tokens: int, sequences: int, context: int, disk_bytes_for_a_row: int
) -> int:
    """Logits, and the tables that describe the rows and the experts."""
    logits = max(LOGIT_ROWS, sequences) * layout.vocabulary * 4
    page_tables = 2 * (min(sequences, tokens) + tokens // TILE_ROWS + 1) * shape.pages(context) * 8
    of_a_step = input_bytes(sequences, 2 * shape.pages(context), disk_bytes_for_a_row)
    return logits + max(page_tables, of_a_step) + expert_table_bytes(layout) + tokens * 64 + 2**18
