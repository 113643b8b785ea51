"""One pass of a batch through the layers: its tiles, its progress, and the rows that leave on the way."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from haloq.native import Backend, Tensor, Type
from haloq.worker.layers.batch import Batch, Tile
from haloq.worker.layers.scratch import Scratch


class AllCancelledError(Exception):
    """Nobody waits for the pass any more."""


@dataclass(eq=False)
class Pass:
    backend: Backend
    scratch: Scratch
    batch: Batch
    is_sweep: bool
    on_progress: Callable[[float], None]  # hears the share of the layers that is done
    _share_done: float = 0.0
    _carried: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._chunks = [part.chunk for part in self.batch.parts]

    def report_progress(self) -> None:
        """A sign of progress, and the moment at which chunks may be cancelled."""
        self.on_progress(self._share_done)
        if all(chunk.cancelled for chunk in self._chunks):
            raise AllCancelledError

    def layers(self, count: int) -> Iterator[int]:
        """Ends early if no row is left."""
        for layer in range(count):
            if self.batch.rows:
                self._share_done = layer / count
                yield layer

    def tiles(self, batch: Batch | None = None) -> Iterator[Tile]:
        """Each comes after a progress report, and its scratch is given back."""
        for tile in (batch or self.batch).tiles:
            self.report_progress()
            before = self.scratch.used_bytes
            yield tile
            self.scratch.used_bytes = before

    def carry(self, width: int, type: Type = Type.F32) -> Tensor:
        """A tensor that spans the pass. Its rows stay those of the batch when others leave."""
        self._carried.append(self.scratch.take(self.batch.rows, width, type))
        return self._carried[-1]

    def gather(self, tile: Tile, tensor: Tensor) -> Tensor:
        """A copy of the tile's rows of a carried tensor, which need not be adjacent there."""
        out = self.scratch.take(tile.rows, tensor.width, tensor.type)
        self.backend.copy(
            [
                (out.slice(start, start + part.rows), tensor.slice(part.row, part.row + part.rows))
                for part, start in zip(tile.parts, tile.starts.tolist(), strict=False)
            ]
        )
        return out

    def keep_only(self, kept: Batch) -> None:
        """Goes on with these rows, and closes the gaps that the others leave."""
        self.batch = kept.packed()
        for old, new in zip(kept.tiles, self.batch.tiles, strict=True):
            for tensor in self._carried if old.parts != new.parts else []:
                with self.scratch.scope():
                    self.backend.copy([(new.of(tensor), self.gather(old, tensor))])
