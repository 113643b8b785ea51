"""Moves experts into slots ahead of their use, and lets go of a slot when the back end is done with it."""

import time
from collections import deque
from itertools import groupby, islice

import numpy as np
from numpy.typing import NDArray

from haloq.worker.memory.counters import Counters
from haloq.worker.memory.experts.arena import Arena, Consumer
from haloq.worker.memory.experts.geometry import Geometry
from haloq.worker.memory.experts.policy import NONE, Placement

Keys = NDArray[np.intp]


class Loader:
    """An expert is held from the start of its read until the fence after its use, and is `fresh` meanwhile.

    Fresh experts have pushed others out, so `window` bounds their number.
    """

    def __init__(
        self, backend: Consumer, geometry: Geometry, placement: Placement, arena: Arena, counters: Counters
    ) -> None:
        self._backend = backend
        self._placement = placement
        self._arena = arena
        self._counters = counters
        layers, experts = geometry.spans.shape[:2]
        self._class_of = [geometry.class_of[layer] for layer in range(layers) for _ in range(experts)]
        self._in_use: deque[tuple[int, Keys]] = deque()  # after which fence each group may give way
        self.window = 1
        self.fresh: set[int] = set()

    @property
    def room(self) -> int:
        return self.window - len(self.fresh)

    def start(self, wanted: deque[int], most: int, urgent: bool) -> int:
        """Starts reads from the front of `wanted`, as far as there are slots for them."""
        started = 0
        while wanted and (count := self._arena.startable(most - started)) > 0:
            kind = self._class_of[wanted[0]]
            alike = list(next(groupby(islice(wanted, count), self._class_of.__getitem__))[1])
            slots = self._placement.victims(kind, len(alike))
            if not len(slots):
                break
            if fence := self._placement.last_use(kind, slots):  # by a transfer that did not hold them
                self._backend.wait(fence)
            keys = np.array([wanted.popleft() for _ in slots])
            self._placement.assign(kind, keys, slots)
            self._placement.held[keys] = True
            for key, slot in zip(alike, slots.tolist(), strict=False):
                self.fresh.add(key)
                self._arena.start(kind, key, slot, urgent)
            started += len(slots)
        return started

    def land(self) -> None:
        """Takes in the reads that have ended. One that failed leaves its slot empty, and raises."""
        for key in [key for key, read in self._arena.reads.items() if read.done]:
            try:
                self._arena.land(key)
            except BaseException:
                self.drop(key)
                raise

    def wait(self) -> bool:
        """Until a read ends or slots come free. False if there is nothing to wait for."""
        if self._arena.reads:
            started = time.perf_counter()
            self._arena.wait_for_any()
            self._counters.read_stall_seconds += time.perf_counter() - started
        elif self._in_use:
            self._backend.wait(self._in_use[0][0])
        else:
            return False
        return True

    def used(self, keys: Keys) -> None:
        """All work on these experts has been queued."""
        self._in_use.append((self._backend.fence(), keys))

    def release(self) -> None:
        while self._in_use and self._backend.reached(self._in_use[0][0]):
            keys = self._in_use.popleft()[1]
            self._placement.held[keys] = False
            self.fresh.difference_update(keys.tolist())

    def drain(self) -> None:
        """Waits for the work on all used experts."""
        if self._in_use:
            self._backend.wait(self._in_use[-1][0])
            self.release()

    def let_go(self, key: int) -> None:
        """Of an expert that was not used after all. It stays if it has landed."""
        if key in self._arena.reads:
            self.drop(key)
        self._placement.held[key] = False
        self.fresh.discard(key)

    def drop(self, key: int) -> None:
        if key in self._arena.reads:
            self._arena.cancel(key)
        if self._placement.slots[key] != NONE:
            self._placement.forget(key)
        self.fresh.discard(key)

    def reset(self) -> None:
        """Leaves nothing held or under way."""
        for key in reversed([*self._arena.reads]):  # newest first, so that no thread moves on to them
            self.drop(key)
        self._backend.wait(self._backend.fence())
        self._in_use.clear()
        self.fresh.clear()
        self._placement.held[:] = False
