"""The slots' memory, in segments so that it can shrink, and the reads that fill it."""

import numpy as np
from numpy.typing import NDArray

from haloq.native import Backend, Tensor, Type
from haloq.native._disk import Read
from haloq.worker.memory.counters import Counters
from haloq.worker.memory.disk import WEIGHT_THREADS, finish, host_buffer, open_reader
from haloq.worker.memory.experts.geometry import Geometry

# Shrinking loses whole segments, so each is a small part of all experts.
_LARGEST_SEGMENT_BYTES = 256 * 2**20
_LEAST_SEGMENTS = 64
# Buffers between the disk and a device whose memory the host cannot address.
STAGING_SLOTS = 8


class Arena:
    def __init__(self, backend: Backend, geometry: Geometry, counters: Counters) -> None:
        self._backend = backend
        self._geometry = geometry
        self._counters = counters
        self._reader = open_reader(geometry.paths, WEIGHT_THREADS)
        self._spans = geometry.spans.reshape(-1, 3, 4)
        self._segments: list[list[list[Tensor]]] = [[] for _ in geometry.slot_bytes]  # each lists its slots
        self._slots: list[list[Tensor]] = [[] for _ in geometry.slot_bytes]
        self._staged = False
        self._spare_buffers: list[NDArray[np.uint8]] = []
        self._uploads: dict[int, tuple[Tensor, NDArray[np.uint8]]] = {}
        self.reads: dict[int, Read] = {}  # by the expert's key, oldest first
        self.addresses = np.zeros((len(self._spans), 3), np.int64)  # by key; valid while it has a slot

    def slot_count(self, kind: int) -> int:
        return len(self._slots[kind])

    def shrink(self, kind: int, most_slots: int) -> None:
        """May leave fewer. No read may be under way."""
        while len(self._slots[kind]) > most_slots:
            del self._slots[kind][-len(self._segments[kind].pop()) :]

    def grow(self, kind: int, slots: int) -> None:
        slot_bytes = self._geometry.slot_bytes[kind]
        segment_bytes = min(_LARGEST_SEGMENT_BYTES, self._geometry.resident_bytes // _LEAST_SEGMENTS)
        while (missing := slots - len(self._slots[kind])) > 0:
            count = min(missing, max(segment_bytes // slot_bytes, 1))
            memory = self._backend.allocate_arena(count * slot_bytes)
            self._staged |= not memory.host_address
            segment = [memory.view(Type.U8, 1, slot_bytes, index * slot_bytes) for index in range(count)]
            self._segments[kind].append(segment)
            self._slots[kind] += segment

    def startable(self, wanted: int) -> int:
        """How many of so many reads can start now."""
        return min(wanted, STAGING_SLOTS - len(self.reads)) if self._staged else wanted

    def start(self, kind: int, key: int, slot: int, urgent: bool) -> None:
        target, spans = self._slots[kind][slot], self._spans[key]
        self.addresses[key] = spans[:, 3] + target.address
        if address := target.host_address:
            self.reads[key] = self._reader.start(spans, address, target, True, urgent)
            return
        spare = self._spare_buffers
        buffer = spare.pop() if spare else host_buffer(max(self._geometry.slot_bytes))
        self._uploads[key] = target, buffer
        self.reads[key] = self._reader.start(spans, buffer.ctypes.data, buffer, True, urgent)

    def wait_for_any(self) -> None:
        self._reader.wait_for_any(list(self.reads.values()))

    def land(self, key: int) -> None:
        """Afterwards queued work may read the slot. If this raises, the read is left to `cancel`."""
        read_bytes = finish(self.reads[key])
        if key in self._uploads:
            target, buffer = self._uploads[key]
            self._backend.upload(target, buffer[: target.nbytes])
        self._retire(key, read_bytes)

    def cancel(self, key: int) -> None:
        self._retire(key, self.reads[key].cancel())

    def _retire(self, key: int, read_bytes: int) -> None:
        del self.reads[key]
        self._counters.expert_read_bytes += read_bytes
        if key in self._uploads:
            self._spare_buffers.append(self._uploads.pop(key)[1])
