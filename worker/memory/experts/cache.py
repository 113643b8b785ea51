"""The expert cache: hands a layer its experts in groups, while the missing ones are read."""

import time
from collections import deque
from collections.abc import Callable, Generator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from haloq.native import Backend
from haloq.worker.files.layouts.base import Layout
from haloq.worker.memory.counters import Counters
from haloq.worker.memory.experts.arena import Arena
from haloq.worker.memory.experts.geometry import Geometry
from haloq.worker.memory.experts.loader import Keys, Loader
from haloq.worker.memory.experts.policy import NONE, Placement, window_slots
from haloq.worker.memory.experts.usage import Ints, Usage

Groups = Generator[tuple[Ints, NDArray[np.int64]], None, None]

# A wrong guess wastes a read, so only experts this likely are read before the router has spoken.
_LIKELY = 0.8
_WARM_READS = 32
_SAVE_SECONDS = 300


class ExpertCache:
    """Resident if the budget holds every expert. It is a hard limit, down to `Geometry.least_bytes`."""

    def __init__(
        self,
        backend: Backend,
        layout: Layout,
        budget_bytes: int,
        counters: Counters,
        usage_file: Path | None,
        on_progress: Callable[[], None] | None = None,
    ) -> None:
        self._counters = counters
        self._usage_file = usage_file
        self._layers, self._experts = len(layout.experts), layout.expert_count
        self._geometry = Geometry(layout)
        self._usage = Usage(self._layers, self._experts, layout.experts_used)
        self._placement = Placement(self._usage, self._geometry.class_of)
        self._arena = Arena(backend, self._geometry, counters)
        self._loader = Loader(backend, self._geometry, self._placement, self._arena, counters)
        self._layer_addresses = list(self._arena.addresses.reshape(self._layers, self._experts, 3))
        self._layer_counts = list(self._usage.counts)
        self._slots: list[int] = []
        self._all_present = False
        self.generation = 0  # changes with `resident` and with its addresses
        self._streaming = False
        self._deferred_budget: int | None = None
        self._sweeping = False
        self._guesses: deque[int] = deque()  # experts to read ahead, soonest first
        self._guessed_layers: deque[int] = deque()
        self._saved_at = time.monotonic()
        if usage_file:
            self._usage.load(usage_file)
        self.resize(budget_bytes)
        self._warm(on_progress)

    @property
    def nbytes(self) -> int:
        return self._geometry.bytes_of(self._slots)

    @property
    def resident(self) -> bool:
        """Every expert is on the device, and stays there until `generation` changes."""
        return self._all_present

    def addresses(self, layer: int) -> NDArray[np.int64]:
        """Of each expert's gate, up and down. Valid while `resident`."""
        return self._layer_addresses[layer]

    def stream(self, layer: int, experts: Ints, pair_counts: Ints, in_order: bool, sweep: bool) -> Groups:
        """Yields ascending subsets of `experts`, each with its gate, up and down addresses.

        Queue all work on a group before asking for the next. With `in_order` the groups ascend too.
        Otherwise cached experts come first, and the others as they land.
        """
        self._streaming = True
        try:
            if self._all_present:
                self._counters.expert_hits += len(experts)
                self._layer_counts[layer][experts] += pair_counts
                yield experts, self._layer_addresses[layer].take(experts, axis=0)
            else:
                self._usage.observe(layer, experts, pair_counts, sweep)
                first_key = layer * self._experts
                for keys in self._groups(layer, experts.astype(np.intp) + first_key, in_order, sweep):
                    yield (keys - first_key).astype(experts.dtype), self._arena.addresses.take(keys, axis=0)
                if layer == self._layers - 1:
                    self._tidy()
        except BaseException:
            self._reset()
            raise
        finally:
            self._streaming = False
        if self._deferred_budget is not None:
            self.resize(self._deferred_budget)

    def read_ahead(self, layer: int, tokens: int) -> None:
        """A sweep will soon route so many tokens in this layer."""
        if self._all_present or not 0 <= layer < self._layers:
            return
        self._enter(sweep=True)
        self._loader.release()
        self._guess(layer, self._usage.chance_among(layer, tokens))
        self._start_guesses()

    def resize(self, budget_bytes: int) -> None:
        """At once, or else as soon as the layer that is being streamed has ended."""
        self._deferred_budget = budget_bytes if self._streaming else None
        wanted = self._geometry.slots_within(budget_bytes)
        if self._streaming or wanted == self._slots:
            return
        self._reset()
        self._usage.refresh()
        self.generation += 1
        self._all_present = False
        try:
            for kind, slots in enumerate(wanted):
                self._arena.shrink(kind, slots)
                self._placement.resize(kind, self._arena.slot_count(kind))
            for kind, slots in enumerate(wanted):
                self._arena.grow(kind, slots)
        finally:
            self._slots = [self._arena.slot_count(kind) for kind in range(len(wanted))]
            for kind, slots in enumerate(self._slots):
                self._placement.resize(kind, slots)
            self._counters.expert_slots = sum(self._slots)

    @property
    def streaming(self) -> bool:
        return self._streaming

    def close(self) -> None:
        self._save_usage()
        self._reset()
        self.generation += 1
        self._all_present = False
        for kind in range(len(self._slots)):
            self._arena.shrink(kind, 0)
            self._placement.resize(kind, 0)
        self._slots = [0] * len(self._slots)

    def _enter(self, sweep: bool) -> None:
        self._loader.window = window_slots(sum(self._slots), self._experts, sweep)
        if sweep != self._sweeping:
            self._sweeping = sweep
            self._guesses.clear()
            self._guessed_layers.clear()

    def _groups(self, layer: int, keys: Keys, in_order: bool, sweep: bool) -> Generator[Keys, None, None]:
        loader, slots, reads = self._loader, self._placement.slots, self._arena.reads
        self._enter(sweep)
        loader.drain()  # costs nothing: the routing that was just fetched came after that work
        waiting: list[int] = keys.tolist()
        self._settle_guesses(layer, set(waiting))
        absent = slots.take(keys) == NONE
        self._placement.held[keys[~absent]] = True
        missing = deque(keys[absent].tolist())
        misses = len(missing) + len(loader.fresh.intersection(waiting))
        self._counters.expert_misses += misses
        self._counters.expert_hits += len(waiting) - misses

        while waiting:
            loader.release()
            loader.land()
            if missing:
                # Guesses about later layers may have filled the window.
                own_room = loader.window // 2 - len(loader.fresh.intersection(waiting))
                loader.start(missing, max(loader.room, own_room), urgent=True)
            if not missing:
                self._look_ahead(layer, sweep)
            unready = reads.keys() | missing
            group = self._next_group(waiting, unready, in_order)
            if group:
                taken = set(group)
                waiting = [key for key in waiting if key not in taken]
                ready = np.array(group)
                yield ready
                loader.used(ready)
            elif missing and (waiting[0] == missing[0] if in_order else reads.keys().isdisjoint(waiting)):
                self._force(missing, waiting)
            else:
                loader.wait()
        loader.release()
        self._look_ahead(layer, sweep)

    def _next_group(self, waiting: list[int], unready: set[int], in_order: bool) -> list[int]:
        """Takes at most half the window, so that the disk can fill the other half meanwhile."""
        fresh, fresh_left = self._loader.fresh, max(self._loader.window // 2, 1)
        group = []
        for key in waiting:
            if key in unready or (key in fresh and not fresh_left):
                if in_order:
                    break
                continue
            fresh_left -= key in fresh
            group.append(key)
        return group

    def _force(self, missing: deque[int], waiting: list[int]) -> None:
        """Nothing can go on until the first missing expert is read, so whatever is needed later gives way."""
        loader = self._loader
        loader.drain()
        if loader.start(missing, max(loader.room, 1), urgent=True):
            return
        if guessed := loader.fresh.difference(waiting):
            loader.let_go(max(guessed))
            return
        last = next(key for key in reversed(waiting) if self._placement.slots[key] != NONE)
        loader.drop(last)
        ascending = sorted([*missing, last])
        missing.clear()
        missing.extend(ascending)

    def _guess(self, layer: int, chance: NDArray[np.float64]) -> None:
        if layer not in self._guessed_layers:
            self._guessed_layers.append(layer)
            first_key = layer * self._experts
            absent = self._placement.slots[first_key : first_key + self._experts] == NONE
            self._guesses.extend((np.flatnonzero(absent & (chance >= _LIKELY)) + first_key).tolist())

    def _look_ahead(self, layer: int, sweep: bool) -> None:
        """Decode goes round and round the layers. A sweep may end early, so it says what comes next."""
        guessed = self._guessed_layers
        while not sweep and len(self._guesses) < self._loader.room:
            following = ((guessed[-1] if guessed else layer) + 1) % self._layers
            if following == layer or following in guessed or len(guessed) >= self._layers // 2:
                break
            self._guess(following, self._usage.worth[following])
        self._start_guesses()

    def _start_guesses(self) -> None:
        if self._guesses:
            self._loader.start(self._guesses, self._loader.room, urgent=False)

    def _settle_guesses(self, layer: int, needed: set[int]) -> None:
        """The router has spoken, so guesses about this layer and any that was passed over are spent."""
        guessed = self._guessed_layers
        spent = {layer}
        while layer in guessed:
            spent.add(guessed.popleft())
        if guessed and guessed[0] != (layer + 1) % self._layers:
            spent.update(guessed)
            guessed.clear()
        while self._guesses and self._guesses[0] // self._experts in spent:
            self._guesses.popleft()
        self._loader.land()
        for key in [key for key in self._loader.fresh if key // self._experts in spent and key not in needed]:
            self._loader.let_go(key)

    def _reset(self) -> None:
        self._guesses.clear()
        self._guessed_layers.clear()
        self._loader.reset()

    def _tidy(self) -> None:
        if self._slots == self._geometry.resident_slots and (self._placement.slots != NONE).all():
            self._loader.land()
            if not self._arena.reads:
                self._reset()
                self.generation += 1
                self._all_present = True
        if time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self._save_usage()

    def _warm(self, on_progress: Callable[[], None] | None) -> None:
        """Fills the slots with the experts that were used most, or with all of them if they fit."""
        resident = self._slots == self._geometry.resident_slots
        counts = self._usage.counts.reshape(-1)
        self._reset()
        for layers, slots in zip(self._geometry.class_layers, self._slots, strict=True):
            keys = (np.array(layers)[:, None] * self._experts + np.arange(self._experts)).reshape(-1)
            keys = keys[np.argsort(-counts[keys], kind="stable")[:slots]]
            wanted = deque(
                keys[(self._placement.slots[keys] == NONE) & (resident | (counts[keys] > 0))].tolist()
            )
            while wanted or self._arena.reads:
                self._loader.start(wanted, _WARM_READS - len(self._arena.reads), urgent=False)
                self._arena.wait_for_any()
                self._loader.land()
                if on_progress:
                    on_progress()
        self._reset()
        self._all_present = resident

    def _save_usage(self) -> None:
        self._saved_at = time.monotonic()
        if self._usage_file and self._usage.counts.any():
            self._usage.save(self._usage_file)
