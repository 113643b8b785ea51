"""The tier of experts that the disk fills: it hands a layer its experts while the missing ones are read."""

from collections import deque
from collections.abc import Callable, Generator

import numpy as np
from numpy.typing import NDArray

from haloq.worker.memory.counters import Counters
from haloq.worker.memory.experts.arena import Arena, Consumer
from haloq.worker.memory.experts.geometry import Geometry
from haloq.worker.memory.experts.loader import Keys, Loader
from haloq.worker.memory.experts.policy import LIKELY, NONE, Placement, window_slots
from haloq.worker.memory.experts.usage import Usage

_FILL_READS = 32
# A cache that has had room for all experts for so long reads the unused ones too, to be resident again.
_STEADY_PASSES = 32


class Tier:
    def __init__(
        self,
        consumer: Consumer,
        geometry: Geometry,
        usage: Usage,
        counters: Counters,
        above: Placement | None = None,
    ) -> None:
        """What a tier `above` holds is not read ahead."""
        self._geometry, self._usage, self._counters, self._above = geometry, usage, counters, above
        self._layers, self._experts = usage.counts.shape
        self.placement = Placement(usage, geometry.class_of)
        self._arena = Arena(consumer, geometry, counters)
        self._loader = Loader(consumer, geometry, self.placement, self._arena, counters)
        self._sweeping = False
        self._passes_at_size = 0
        self._guesses: deque[int] = deque()  # experts to read ahead, soonest first
        self._guessed_layers: deque[int] = deque()
        self.addresses, self.host_addresses = self._arena.addresses, self._arena.host_addresses

    @property
    def slots(self) -> list[int]:
        return self._arena.segments.counts()

    @property
    def reading(self) -> bool:
        return bool(self._arena.reads)

    def read_ahead(self, layer: int, tokens: int) -> None:
        self._enter(sweep=True)
        self._loader.release()
        self._guess(layer, self._usage.chance_among(layer, tokens))
        self._start_guesses()

    def resize(self, wanted: list[int], on_progress: Callable[[], None] | None = None) -> None:
        self.reset()
        segments, self._passes_at_size = self._arena.segments, 0
        try:
            for kind, slots in enumerate(wanted):
                segments.shrink(kind, slots)
                self.placement.resize(kind, self.slots[kind])
            for kind, slots in enumerate(wanted):
                segments.grow(kind, slots, on_progress)
        finally:
            for kind, slots in enumerate(self.slots):
                self.placement.resize(kind, slots)

    def fill(self, on_progress: Callable[[], None] | None) -> None:
        """With the experts that were used most, or with all of them if they fit."""
        resident = self.slots == self._geometry.resident_slots
        counts = self._usage.counts.reshape(-1)
        for kind, slots in enumerate(self.slots):
            keys = self._geometry.keys_of(kind)
            keys = keys[np.argsort(-counts[keys], kind="stable")[:slots]]
            self.load(keys[resident | (counts[keys] > 0)], on_progress)

    def load(self, keys: Keys, on_progress: Callable[[], None] | None) -> None:
        """Waits for them. There must be empty slots for all."""
        wanted = deque(keys.tolist())
        while wanted or self._arena.reads:
            self._loader.start(wanted, _FILL_READS - len(self._arena.reads), urgent=False)
            self._arena.wait_for_any()
            self._loader.land()
            if on_progress:
                on_progress()
        self.reset()

    def settle(self) -> bool:
        """After a pass over the layers. Whether every expert is here."""
        if self.slots != self._geometry.resident_slots:
            return False
        self._passes_at_size += 1
        if self._passes_at_size > _STEADY_PASSES:
            self.load(np.flatnonzero(self.placement.slots == NONE)[:_FILL_READS], None)
        if (self.placement.slots == NONE).any():
            return False
        self._loader.land()
        if self.reading:
            return False
        self.reset()
        return True

    def landed(self, keys: Keys) -> Keys:
        """Those of them that are here."""
        keys = keys.compress(self.placement.slots[keys] != NONE)
        return keys.compress(~np.isin(keys, list(self._arena.reads))) if self.reading else keys

    def give_up(self, keys: Keys) -> None:
        """Empties their slots, unless they are in use."""
        for key in self.landed(keys[~self.placement.held[keys]]).tolist():
            self.placement.forget(key)

    def make_room(self, kind: int, keys: Keys) -> Keys:
        """Returns those that were absent and now have a slot, which the caller must fill."""
        keys = keys.compress(self.placement.slots[keys] == NONE)
        slots = self.placement.victims(kind, len(keys))
        keys = keys[: len(slots)]
        self.placement.assign(kind, keys, slots)
        for key, slot in zip(keys.tolist(), slots.tolist(), strict=True):
            self._arena.place(kind, key, slot)
        return keys

    def _enter(self, sweep: bool) -> None:
        self._loader.window = window_slots(sum(self.slots), self._experts, sweep)
        if sweep != self._sweeping:
            self._sweeping = sweep
            self._guesses.clear()
            self._guessed_layers.clear()

    def groups(self, layer: int, keys: Keys, in_order: bool, sweep: bool) -> Generator[Keys, None, None]:
        """As `ExpertCache.stream`. For a tier above, an empty group says that a wait comes next."""
        loader, slots, reads = self._loader, self.placement.slots, self._arena.reads
        self._enter(sweep)
        loader.drain()  # costs nothing: the routing that was just fetched came after that work
        waiting: list[int] = keys.tolist()
        self._settle_guesses(layer, set(waiting))
        absent = slots.take(keys) == NONE
        self.placement.held[keys[~absent]] = True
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
                if self._above:
                    yield keys[:0]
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
        last = next(key for key in reversed(waiting) if self.placement.slots[key] != NONE)
        loader.drop(last)
        ascending = sorted([*missing, last])
        missing.clear()
        missing.extend(ascending)

    def _guess(self, layer: int, chance: NDArray[np.float64]) -> None:
        if layer not in self._guessed_layers:
            self._guessed_layers.append(layer)
            first_key = layer * self._experts
            absent = self.placement.slots[first_key : first_key + self._experts] == NONE
            if self._above:
                absent &= self._above.slots[first_key : first_key + self._experts] == NONE
            self._guesses.extend((np.flatnonzero(absent & (chance >= LIKELY)) + first_key).tolist())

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

    def reset(self) -> None:
        self._guesses.clear()
        self._guessed_layers.clear()
        self._loader.reset()
