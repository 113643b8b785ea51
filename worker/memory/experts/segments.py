"""The slots' memory, in segments so that it can shrink."""

from collections.abc import Callable

from haloq.native import Tensor, Type
from haloq.worker.memory.experts.geometry import Geometry

# Shrinking loses whole segments, so each is a small part of all experts.
_LARGEST_SEGMENT_BYTES = 256 * 2**20
_LEAST_SEGMENTS = 64


class Segments:
    def __init__(self, allocate: Callable[[int], Tensor], geometry: Geometry) -> None:
        self._allocate, self._geometry = allocate, geometry
        self._ends: list[list[int]] = [[0] for _ in geometry.slot_bytes]  # the slots up to each segment's end
        self.slots: list[list[Tensor]] = [[] for _ in geometry.slot_bytes]  # for each class

    def counts(self) -> list[int]:
        return [len(slots) for slots in self.slots]

    def kept(self, kind: int, most_slots: int) -> int:
        """How many slots `shrink` would leave."""
        return max(end for end in self._ends[kind] if end <= most_slots)

    def shrink(self, kind: int, most_slots: int) -> None:
        self._ends[kind] = [end for end in self._ends[kind] if end <= most_slots]
        del self.slots[kind][self._ends[kind][-1] :]

    def grow(self, kind: int, slots: int, on_progress: Callable[[], None] | None) -> None:
        slot_bytes = self._geometry.slot_bytes[kind]
        segment_bytes = min(_LARGEST_SEGMENT_BYTES, self._geometry.resident_bytes // _LEAST_SEGMENTS)
        while (missing := slots - len(self.slots[kind])) > 0:
            count = min(missing, max(segment_bytes // slot_bytes, 1))
            memory = self._allocate(count * slot_bytes)
            self.slots[kind] += [memory.view(Type.U8, 1, slot_bytes, n * slot_bytes) for n in range(count)]
            self._ends[kind].append(len(self.slots[kind]))
            if on_progress:
                on_progress()
