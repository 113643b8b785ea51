"""A discrete GPU's tier of experts, which is filled from the tier in pinned RAM."""

from collections.abc import Callable, Generator
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from haloq.native._gpu import GpuBackend
from haloq.worker.memory.counters import Counters
from haloq.worker.memory.experts.geometry import Geometry
from haloq.worker.memory.experts.loader import Keys
from haloq.worker.memory.experts.policy import LIKELY, NONE, Placement, passing_slots, window_slots
from haloq.worker.memory.experts.segments import Segments
from haloq.worker.memory.experts.tier import Tier
from haloq.worker.memory.experts.usage import Usage

_FILL_EXPERTS = 64
# An anchored expert changes places with one that is used so much more: a factor, and pairs against noise.
_EXCHANGE_RATIO, _EXCHANGE_MARGIN = 2, 16
_MOST_EXCHANGES = 8  # in a step, since each takes the bus from it


class _Bus:
    """What the tier in RAM takes for its back end: its experts are used by transfers."""

    def __init__(self, backend: GpuBackend) -> None:
        self.allocate_arena, self.upload = backend.allocate_pinned, backend.upload
        self.reached, self.wait = backend.transferred, backend.wait_for_transfer
        self.ticket = 0

    def fence(self) -> int:
        return self.ticket


class CardTier:
    """What RAM has no room for is anchored: it stays on the GPU, and is not in RAM. Other slots take turns.

    The host never waits for a transfer or for a slot. The two queues wait for each other on the GPU.
    """

    def __init__(self, backend: GpuBackend, geometry: Geometry, usage: Usage, counters: Counters) -> None:
        self._backend, self._geometry, self._usage, self._counters = backend, geometry, usage, counters
        self._bus = _Bus(backend)
        self._placement = Placement(usage, geometry.class_of)
        self._segments = Segments(backend.allocate, geometry)
        self._ram = Tier(self._bus, geometry, usage, counters, above=self._placement)
        self._places = geometry.spans[..., 3].reshape(-1, 3)  # by key: of its matrices in a slot
        self._slot_addresses: list[NDArray[np.int64]] = []
        self._anchored = np.zeros(len(self._places), np.bool_)
        self._tickets = np.zeros(len(self._places), np.int64)  # by key: of the transfer that brought it
        self._guessed = np.zeros(len(self._places), np.bool_)  # brought ahead, and not yet used
        self._covered = False  # every expert is here or in RAM
        self._layer_ahead: int | None = None
        self._next_ahead: tuple[int, int] | None = None
        self.addresses = np.zeros_like(self._places)

    @property
    def slots(self) -> list[int]:
        return self._segments.counts()

    @property
    def host_slots(self) -> list[int]:
        return self._ram.slots

    def groups(self, layer: int, keys: Keys, in_order: bool, sweep: bool) -> Generator[Keys, None, None]:
        placement, kind = self._placement, self._geometry.class_of[layer]
        self._hold_only(keys)
        if in_order:
            self._free_a_slot(kind, keys)
        usable = placement.slots[keys] != NONE
        waiting = np.ones(len(keys), np.bool_)
        self._counters.expert_hits += int(usable.sum())
        self._counters.expert_host_hits += int(self._guessed[keys[usable]].sum())
        self._guessed[keys] = False

        def hand_out() -> Generator[Keys, None, None]:
            chosen = waiting & (np.logical_and.accumulate(usable) if in_order else usable)
            if len(group := keys[chosen]):
                waiting[chosen] = False
                self._backend.order_after_transfer(int(self._tickets[group].max()))
                yield group
                placement.note_use(kind, group, self._backend.fence())
                placement.held[group] = self._anchored[group]

        # Each group is handed out once the next is on the bus, and its slots then take the one after that.
        most = max(self._window(kind, sweep) // 2, 1)
        with closing(self._from_ram(layer, keys[~usable], in_order, sweep)) as arrivals:
            for in_ram in arrivals:
                if not len(in_ram):  # the disk must be waited for
                    yield from hand_out()
                while len(in_ram):
                    count = self._bring(kind, in_ram[:most])
                    yield from hand_out()
                    usable[keys.searchsorted(in_ram[:count])] = True
                    in_ram = in_ram[count:]
        yield from hand_out()
        self._look_ahead(layer, sweep)

    def landed(self, keys: Keys) -> Keys:
        """Those of them that are here. A guess may still be on the bus."""
        return keys.compress((self._placement.slots[keys] != NONE) & ~self._guessed[keys])

    def read_ahead(self, layer: int, tokens: int) -> None:
        if not self._covered:
            self._ram.read_ahead(layer, tokens)
        if self._layer_ahead == layer - 1:  # whose experts must not be pushed out before their use
            self._next_ahead = layer, tokens
        elif self._layer_ahead != layer:
            self._guess(layer, self._usage.chance_among(layer, tokens), sweep=True)

    def resize(self, wanted: list[int], on_progress: Callable[[], None] | None = None) -> None:
        self.reset()
        placement = self._placement
        try:
            for kind, slots in enumerate(wanted):
                kept, keys = self._segments.kept(kind, slots), self._geometry.keys_of(kind)
                if len(lost := keys[self._anchored[keys] & (placement.slots[keys] >= kept)]):
                    self._anchor(self._unanchored(kind, below_slot=kept)[: len(lost)])
                    self._unanchor(kind, lost[: self._ram.placement.empty_slots(kind)])
                    self._anchored[lost] = False
                    self._bus.wait(self._bus.ticket)
                self._segments.shrink(kind, slots)
                placement.resize(kind, kept)
            for kind, slots in enumerate(wanted):
                self._segments.grow(kind, slots, on_progress)
        finally:
            self._slot_addresses = [
                np.array([slot.address for slot in slots], np.int64) for slots in self._segments.slots
            ]
            for kind, slots in enumerate(self.slots):
                placement.resize(kind, slots)
        self._balance()

    def resize_host(self, wanted: list[int], on_progress: Callable[[], None] | None = None) -> None:
        self.reset()
        self._ram.resize(wanted, on_progress)
        self._balance()

    def fill(self, on_progress: Callable[[], None] | None) -> None:
        """Both tiers, with the experts that were used most on the GPU."""
        for kind, (slots, host_slots) in enumerate(zip(self.slots, self.host_slots, strict=True)):
            keys = self._geometry.keys_of(kind)
            keys = keys[np.argsort(-self._usage.worth.reshape(-1)[keys], kind="stable")]
            anchors, step = self._anchors_wanted(kind), min(host_slots, _FILL_EXPERTS)
            for start in range(0, anchors, step):
                part = keys[start : min(start + step, anchors)]
                self._ram.load(part, on_progress)
                self._bring(kind, part)
                self._anchor(part)
            self._ram.load(keys[anchors : anchors + host_slots], on_progress)
            self._bring(kind, keys[anchors : min(slots, anchors + host_slots)])
        self.reset()

    def settle(self) -> bool:
        """After a pass over the layers. Whether every expert is here."""
        self._balance()
        if (self._placement.slots == NONE).any():
            return False
        self.reset()
        return True

    def reset(self) -> None:
        self._ram.reset()
        self._backend.wait(self._backend.fence())
        self._layer_ahead = self._next_ahead = None

    # ---- From RAM

    def _from_ram(self, layer: int, keys: Keys, in_order: bool, sweep: bool) -> Generator[Keys, None, None]:
        counters = self._counters
        if self._covered and (self._ram.placement.slots[keys] != NONE).all():
            counters.expert_hits += len(keys)
            counters.expert_host_hits += len(keys)
            yield keys
        else:
            self._covered, misses = False, counters.expert_misses
            yield from self._ram.groups(layer, keys, in_order, sweep)
            counters.expert_host_hits += len(keys) - (counters.expert_misses - misses)

    def _bring(self, kind: int, keys: Keys) -> int:
        """Starts the transfers of as many of these as have a slot to go to, and holds them."""
        placement = self._placement
        slots = placement.victims(kind, len(keys))
        if len(keys := keys[: len(slots)]):
            after_fence = placement.last_use(kind, slots)
            placement.assign(kind, keys, slots)
            placement.held[keys] = True
            self.addresses[keys] = self._slot_addresses[kind][slots, None] + self._places[keys]
            self._tickets[keys] = self._transfer(kind, keys, True, after_fence)
        return len(keys)

    def _transfer(self, kind: int, keys: Keys, to_gpu: bool, after_fence: int) -> int:
        on_gpu, in_ram = (
            self._slot_addresses[kind][self._placement.slots[keys]],
            self._ram.host_addresses[keys],
        )
        spans = np.full((len(keys), 3), self._geometry.slot_bytes[kind], np.int64)
        spans[:, 0], spans[:, 1] = (on_gpu, in_ram) if to_gpu else (in_ram, on_gpu)
        self._bus.ticket = self._backend.transfer(spans, to_gpu, after_fence)
        self._ram.placement.note_use(kind, keys, self._bus.ticket)
        self._counters.expert_transfer_bytes += len(keys) * self._geometry.slot_bytes[kind]
        return self._bus.ticket

    def _hold_only(self, keys: Keys) -> None:
        self._placement.held[:] = self._anchored
        self._placement.held[keys] = True

    def _free_a_slot(self, kind: int, keys: Keys) -> None:
        """In order, a miss cannot wait for the slot of a later hit. So the last of them gives way."""
        here = self._placement.slots[keys] != NONE
        if not here.all() and not len(self._placement.victims(kind, 1)):
            self._placement.forget(int(keys[here & ~self._anchored[keys]][-1]))

    def _window(self, kind: int, sweep: bool) -> int:
        return window_slots(len(self._slot_addresses[kind]), self._geometry.experts, sweep)

    def _look_ahead(self, layer: int, sweep: bool) -> None:
        """Keeps the bus busy while the next layer's attention runs."""
        said, self._layer_ahead, self._next_ahead = self._next_ahead, None, None
        if not sweep:
            following = (layer + 1) % len(self._usage.worth)
            self._guess(following, self._usage.worth[following], sweep)
        elif said:
            self._guess(said[0], self._usage.chance_among(*said), sweep)

    def _guess(self, layer: int, chance: NDArray[np.float64], sweep: bool) -> None:
        self._layer_ahead = layer if sweep else None
        if len(likely := np.flatnonzero(chance >= LIKELY) + layer * self._geometry.experts):
            kind = self._geometry.class_of[layer]
            keys = self._ram.landed(likely[self._placement.slots[likely] == NONE])[
                : self._window(kind, sweep)
            ]
            self._hold_only(likely)
            self._guessed[keys[: self._bring(kind, keys)]] = True

    # ---- Anchors

    def _anchors_wanted(self, kind: int) -> int:
        slots = self.slots[kind]
        lacking = self._geometry.resident_slots[kind] - self.host_slots[kind]
        return min(lacking, slots - passing_slots(slots, self._geometry.experts))

    def _balance(self) -> None:
        """Keeps as many anchored as RAM lacks slots, and lets them follow what is used most."""
        counts = self._usage.counts.reshape(-1)
        for kind in range(len(self.slots)):
            keys = self._geometry.keys_of(kind)
            anchored = keys[self._anchored[keys]]
            self._ram.give_up(anchored)  # those that were in use as they were anchored
            worst, best = anchored[np.argsort(counts[anchored])], self._unanchored(kind)
            if (lacking := self._anchors_wanted(kind) - len(anchored)) > 0:
                self._anchor(best[:lacking])
            elif lacking < 0:
                self._unanchor(kind, worst[:-lacking])
            else:
                best = best[~self._ram.placement.held[best]]
                most = min(len(worst), len(best), _MOST_EXCHANGES)
                better = counts[best[:most]] > _EXCHANGE_RATIO * counts[worst[:most]] + _EXCHANGE_MARGIN
                self._anchor(best[:most][better])
                self._unanchor(kind, worst[:most][better])
        nowhere = (self._placement.slots == NONE) & (self._ram.placement.slots == NONE)
        self._covered = not nowhere.any() and not self._ram.reading

    def _unanchored(self, kind: int, below_slot: float = np.inf) -> Keys:
        """Those on the GPU, most used first."""
        keys = self._geometry.keys_of(kind)
        slots = self._placement.slots[keys]
        keys = keys.compress((slots != NONE) & (slots < below_slot) & ~self._anchored[keys])
        return keys.take(np.argsort(-self._usage.counts.reshape(-1)[keys]))

    def _anchor(self, keys: Keys) -> None:
        self._anchored[keys] = True
        self._ram.give_up(keys)

    def _unanchor(self, kind: int, keys: Keys) -> None:
        """They may be pushed out from now on, so RAM gets a copy."""
        self._anchored[keys] = False
        if len(placed := self._ram.make_room(kind, keys)):
            self._transfer(kind, placed, False, 0)
