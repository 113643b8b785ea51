"""Which expert has which slot, and which gives way. Plain bookkeeping: nothing here reads or computes."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from haloq.worker.memory.experts.usage import Usage

NONE = -1
# A wrong guess wastes a read, so only experts this likely are fetched before the router has spoken.
LIKELY = 0.8


def window_slots(slots: int, experts: int, sweep: bool) -> int:
    """How many experts may be on their way through. A sweep reads on while its long attention runs."""
    share = slots // 3 if sweep else max(slots // 24, min(slots // 3, 8))
    return max(min(share, experts), 2)


def passing_slots(slots: int, experts: int) -> int:
    """How many of a discrete GPU's slots are never anchored, so that experts from RAM can pass through."""
    return min(window_slots(slots, experts, sweep=True), slots)


class Placement:
    """An expert's key is `layer * experts + expert`. Each class of layers numbers its own slots from 0.

    The expert that is least likely to be needed gives way. What a sweep brings in is mostly such an expert
    itself, so a sweep circles through a few slots and leaves the others to decode.
    """

    def __init__(self, usage: Usage, class_of: Mapping[int, int]) -> None:
        self._experts = usage.worth.shape[1]
        self._worth = usage.worth.reshape(-1)
        self._class_of = class_of
        self._keys = {kind: np.empty(0, np.intp) for kind in class_of.values()}  # by slot
        self._fences = {kind: np.empty(0, np.int64) for kind in class_of.values()}  # by slot
        self.slots = np.full(usage.worth.size, NONE, np.intp)  # by key
        self.held = np.zeros(usage.worth.size, np.bool_)  # by key: it may not give way

    def resize(self, kind: int, slots: int) -> None:
        """The experts in slots that go are forgotten."""
        keys = self._keys[kind]
        lost = keys[slots:]
        self.slots[lost[lost != NONE]] = NONE
        self._keys[kind] = np.concatenate([keys[:slots], np.full(max(slots - len(keys), 0), NONE)])
        self._fences[kind] = np.pad(self._fences[kind][:slots], (0, max(slots - len(keys), 0)))

    def empty_slots(self, kind: int) -> int:
        return int(np.count_nonzero(self._keys[kind] == NONE))

    def note_use(self, kind: int, keys: NDArray[np.intp], fence: int) -> None:
        """Their slots may give way, but must not be written before this fence."""
        self._fences[kind][self.slots[keys]] = fence

    def last_use(self, kind: int, slots: NDArray[np.intp]) -> int:
        return int(self._fences[kind][slots].max())

    def victims(self, kind: int, count: int) -> NDArray[np.intp]:
        """Up to `count` slots that may be filled: empty ones, lowest first, or else the cheapest to lose."""
        keys = self._keys[kind]
        cost = self._worth.take(keys)
        cost[self.held.take(keys)] = np.inf
        empty = np.flatnonzero(keys == NONE)
        if len(empty) >= count:
            return empty[:count]
        cost[empty] = -1
        chosen = np.argpartition(cost, count - 1)[:count] if count < len(cost) else np.arange(len(cost))
        return chosen.compress(cost[chosen] != np.inf)

    def assign(self, kind: int, keys: NDArray[np.intp], slots: NDArray[np.intp]) -> None:
        evicted = self._keys[kind][slots]
        self.slots[evicted[evicted != NONE]] = NONE
        self._keys[kind][slots] = keys
        self.slots[keys] = slots

    def forget(self, key: int) -> None:
        self._keys[self._class_of[key // self._experts]][self.slots[key]] = NONE
        self.slots[key] = NONE
        self.held[key] = False
