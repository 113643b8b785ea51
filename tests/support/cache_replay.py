"""Replays visits through the cache's policy, LRU and the optimum. Each gives the misses of every visit."""

import heapq
from collections import OrderedDict

import numpy as np

from haloq.worker.memory.experts.policy import NONE, Placement, window_slots
from haloq.worker.memory.experts.usage import Usage


class PolicyCache:
    """The real bookkeeping, with reads that end at once."""

    def __init__(self, layers, experts, used, slots):
        self._experts = experts
        self._usage = Usage(layers, experts, used)
        self._placement = Placement(self._usage, dict.fromkeys(range(layers), 0))
        self.resize(slots)

    def resize(self, slots):
        self._slots = slots
        self._placement.resize(0, slots)

    def misses(self, visit):
        placement = self._placement
        self._usage.observe(*visit)
        keys = visit.experts + visit.layer * self._experts
        missing = keys[placement.slots[keys] == NONE]
        if not visit.sweep or not len(missing):
            keys = missing  # in decode the cached experts have run before any slot is taken twice
        window = window_slots(self._slots, self._experts, visit.sweep)
        placement.held[keys] = True
        for start in range(0, len(missing), window):
            group = missing[start : start + window]
            placement.assign(0, group, placement.victims(0, len(group)))
            placement.held[keys[keys <= group[-1]]] = False
        placement.held[keys] = False
        return len(missing)


def policy_misses(visits, layers, experts, used, slots):
    cache = PolicyCache(layers, experts, used, slots)
    return np.array([cache.misses(visit) for visit in visits])


def lru_misses(visits, experts, slots):
    cached, misses = OrderedDict(), []
    for visit in visits:
        missing = []
        for key in (visit.experts + visit.layer * experts).tolist():
            if key in cached:
                cached.move_to_end(key)
            else:
                missing.append(key)
        cached.update(dict.fromkeys(missing))
        while len(cached) > slots:
            cached.popitem(last=False)
        misses.append(len(missing))
    return np.array(misses)


def optimal_misses(visits, layers, experts, slots):
    """Belady's rule: the expert whose next use is furthest away gives way. It does not read ahead."""
    next_use, next_uses = np.full((layers, experts), len(visits)), []
    for time, visit in reversed([*enumerate(visits)]):
        next_uses.append(next_use[visit.layer, visit.experts])
        next_use[visit.layer, visit.experts] = time
    cached, furthest, misses = set(), [], []
    for visit, uses in zip(visits, reversed(next_uses), strict=True):
        keys = (visit.experts + visit.layer * experts).tolist()
        before = len(cached)
        cached.update(keys)
        misses.append(len(cached) - before)
        for use, key in zip(uses.tolist(), keys, strict=True):
            heapq.heappush(furthest, (-use, key))  # entries for past uses sink to the bottom
        while len(cached) > slots:
            cached.remove(heapq.heappop(furthest)[1])
    return np.array(misses)
