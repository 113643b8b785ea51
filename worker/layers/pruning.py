"""Which rows may leave a pass early, because no output depends on them any more. That changes no bit."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from haloq.worker.layers.batch import Batch
from haloq.worker.layers.passes import Pass


class Pruning(ABC):
    @abstractmethod
    def split(self, run: Pass, layer: int, layers: int) -> tuple[Batch, Batch]:
        """The rows that a block only has to remember, and those that go through it."""

    def reach(self, layers: int) -> int:
        """As `Model.pruning_reach`."""
        return 0


@dataclass(frozen=True)
class LastBlock(Pruning):
    """A row without logits needs no more of the last block than what later positions see of it."""

    def split(self, run: Pass, layer: int, layers: int) -> tuple[Batch, Batch]:
        if run.is_sweep and layer == layers - 1:
            return run.batch.split(lambda chunk: chunk.first_logit)
        return Batch([]), run.batch


@dataclass(frozen=True)
class Suffix(Pruning):
    """From the block `first` on, a position reaches later ones only through windows."""

    first: int
    window: int

    def split(self, run: Pass, layer: int, layers: int) -> tuple[Batch, Batch]:
        """Cancelled rows are in neither part."""
        reach = (layers - 1 - layer) * (self.window - 1)
        return run.batch.split(lambda chunk: chunk.first_needed - reach if layer >= self.first else 0)

    def reach(self, layers: int) -> int:
        return (layers - self.first) * self.window
