"""The expert cache: hands a layer its experts in groups, while the missing ones come."""

import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray

from haloq.native import Backend
from haloq.native._gpu import GpuBackend
from haloq.worker.files.layouts.base import Layout
from haloq.worker.memory.counters import Counters
from haloq.worker.memory.experts.card import CardTier
from haloq.worker.memory.experts.geometry import Geometry
from haloq.worker.memory.experts.tier import Tier
from haloq.worker.memory.experts.usage import Ints, Usage

Groups = Generator[tuple[Ints, NDArray[np.int64]], None, None]

_SAVE_SECONDS = 300


class ExpertCache:
    """Resident if the budget holds every expert. It is a hard limit, down to `Geometry.least_bytes`.

    With `host_budget_bytes`, the back end is a discrete GPU, with that pinned RAM between it and the disk.
    """

    def __init__(
        self,
        backend: Backend,
        layout: Layout,
        budget_bytes: int,
        counters: Counters,
        usage_file: Path | None,
        on_progress: Callable[[], None] | None = None,
        host_budget_bytes: int = 0,
        copies: Sequence[Mapping[Path, Path]] = (),
    ) -> None:
        self._counters = counters
        self._usage_file = usage_file
        self._layers, self._experts = len(layout.experts), layout.expert_count
        self._geometry = geometry = Geometry(layout, copies)
        self._usage = Usage(self._layers, self._experts, layout.experts_used)
        if usage_file:
            self._usage.load(usage_file)
        self._card: CardTier | None = None
        if host_budget_bytes:
            self._card = CardTier(cast(GpuBackend, backend), geometry, self._usage, counters)
            self._card.resize_host(geometry.slots_within(host_budget_bytes), on_progress)
        self._tier = self._card or Tier(backend, geometry, self._usage, counters)
        self._layer_addresses = list(self._tier.addresses.reshape(self._layers, self._experts, 3))
        self._layer_counts = list(self._usage.counts)
        self._streaming = False
        self._deferred: dict[Callable[[int], None], int] = {}
        self._saved_at = time.monotonic()
        self._tier.resize(geometry.slots_within(budget_bytes), on_progress)
        self._count_slots()
        self._tier.fill(on_progress)
        # Every expert is on the device, and stays at its `addresses` until `generation` changes.
        self.resident = self._tier.settle()
        self.generation = 0

    @property
    def nbytes(self) -> int:
        return self._geometry.bytes_of(self._tier.slots)

    @property
    def host_nbytes(self) -> int:
        return self._geometry.bytes_of(self._card.host_slots) if self._card else 0

    def addresses(self, layer: int) -> NDArray[np.int64]:
        """Of each expert's gate, up and down. Valid while `resident`."""
        return self._layer_addresses[layer]

    def at_hand(self, layer: int) -> NDArray[np.int64]:
        """The addresses of the layer's experts that need no wait, and zeros for the others.

        Work on them may be queued just before `stream`, which then keeps those that it is asked for.
        """
        first_key, addresses = layer * self._experts, np.zeros((self._experts, 3), np.int64)
        keys = self._tier.landed(np.arange(first_key, first_key + self._experts))
        addresses[keys - first_key] = self._tier.addresses.take(keys, axis=0)
        return addresses

    def note_resident_use(self, pairs: NDArray[np.int32], hits: int) -> None:
        """Resident experts are used without `stream`. `pairs` has a row for each layer."""
        self._usage.counts += pairs
        self._counters.expert_hits += hits

    def stream(self, layer: int, experts: Ints, pair_counts: Ints, in_order: bool, sweep: bool) -> Groups:
        """Yields ascending subsets of `experts`, each with its gate, up and down addresses.

        Queue all work on a group before asking for the next. With `in_order` the groups ascend too.
        Otherwise cached experts come first, and the others as they land.
        """
        self._streaming = True
        try:
            if self.resident:
                self._counters.expert_hits += len(experts)
                self._layer_counts[layer][experts] += pair_counts
                yield experts, self._layer_addresses[layer].take(experts, axis=0)
            else:
                self._usage.observe(layer, experts, pair_counts, sweep)
                tier, first_key = self._tier, layer * self._experts
                with closing(
                    tier.groups(layer, experts.astype(np.intp) + first_key, in_order, sweep)
                ) as groups:
                    for keys in groups:
                        yield (keys - first_key).astype(experts.dtype), tier.addresses.take(keys, axis=0)
                if layer == self._layers - 1:
                    self._tidy()
        except BaseException:
            self._tier.reset()
            raise
        finally:
            self._streaming = False
        while self._deferred:
            resize, budget_bytes = self._deferred.popitem()
            resize(budget_bytes)

    def read_ahead(self, layer: int, tokens: int) -> None:
        """A sweep will soon route so many tokens in this layer."""
        if not self.resident and 0 <= layer < self._layers:
            self._tier.read_ahead(layer, tokens)

    def resize(self, budget_bytes: int) -> None:
        """At once, or else as soon as the layer that is being streamed has ended."""
        wanted = self._geometry.slots_within(budget_bytes)
        if self._defer(self.resize, budget_bytes) or wanted == self._tier.slots:
            return
        self._usage.refresh()
        self.resident = False
        self.generation += 1
        try:
            self._tier.resize(wanted)
        finally:
            self._count_slots()

    def resize_host(self, budget_bytes: int) -> None:
        """The same for the pinned RAM beside a discrete GPU."""
        wanted = self._geometry.slots_within(budget_bytes)
        if not self._card or self._defer(self.resize_host, budget_bytes) or wanted == self._card.host_slots:
            return
        try:
            self._card.resize_host(wanted)
        finally:
            self._count_slots()

    @property
    def streaming(self) -> bool:
        return self._streaming

    def close(self) -> None:
        self._save_usage()
        self.resident = False
        self.generation += 1
        nothing = [0] * len(self._tier.slots)
        if self._card:
            self._card.resize_host(nothing)
        self._tier.resize(nothing)

    def _defer(self, resize: Callable[[int], None], budget_bytes: int) -> bool:
        self._deferred.pop(resize, None)
        if self._streaming:
            self._deferred[resize] = budget_bytes
        return self._streaming

    def _count_slots(self) -> None:
        self._counters.expert_slots = sum(self._tier.slots)
        self._counters.host_expert_slots = sum(self._card.host_slots) if self._card else 0

    def _tidy(self) -> None:
        if self._tier.settle():
            self.resident = True
            self.generation += 1
        if time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self._save_usage()

    def _save_usage(self) -> None:
        self._saved_at = time.monotonic()
        if self._usage_file and self._usage.counts.any():
            self._usage.save(self._usage_file)
