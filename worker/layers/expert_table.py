"""What the back end knows of resident experts: where each lies, and how often it was chosen."""

from haloq.native import Backend, Type
from haloq.worker.files.layouts import Layout
from haloq.worker.layers.scratch import Scratch
from haloq.worker.memory.experts.cache import ExpertCache

# Reading the tallies costs a wait.
_STEPS_BETWEEN_REPORTS = 256


def expert_table_bytes(layout: Layout) -> int:
    return len(layout.experts) * (layout.expert_count * (3 * 8 + 2 * 4) + 256) + 256


class ExpertTable:
    def __init__(self, backend: Backend, scratch: Scratch, layout: Layout, cache: ExpertCache) -> None:
        """It keeps its part of `scratch` for good."""
        self._backend, self._cache = backend, cache
        self._generation: int | None = None
        self._steps = 0
        self.matrices = {layer: scratch.take(layout.expert_count, 3, Type.I64) for layer in layout.experts}
        self._tallies = scratch.take(2 * len(layout.experts), layout.expert_count, Type.I32)
        self.tallies = {
            layer: self._tallies.slice(2 * i, 2 * i + 2) for i, layer in enumerate(layout.experts)
        }
        backend.zero(self._tallies)

    def complete(self) -> bool:
        """Whether `matrices` has every expert. The next progress report may shrink the cache."""
        if self._cache.resident and self._generation != self._cache.generation:
            self._generation = self._cache.generation
            for layer, matrices in self.matrices.items():
                self._backend.upload(matrices, self._cache.addresses(layer))
        return self._cache.resident

    def count_step(self, is_sweep: bool) -> None:
        self._steps += 1
        if self._cache.resident and (is_sweep or self._steps >= _STEPS_BETWEEN_REPORTS):
            self.report()

    def report(self) -> None:
        """Tells the cache of the uses that it has not seen."""
        if self._steps:
            tallies, self._steps = self._backend.download(self._tallies), 0
            self._backend.zero(self._tallies)
            self._cache.note_resident_use(pairs=tallies[0::2], hits=int(tallies[1::2].sum()))
