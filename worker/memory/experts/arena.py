"""A tier's slots, and the reads that fill them."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from haloq.native import Tensor
from haloq.native._disk import Read
from haloq.worker.memory.counters import Counters
from haloq.worker.memory.disk import WEIGHT_THREADS, finish, host_buffer, open_reader
from haloq.worker.memory.experts.geometry import Geometry
from haloq.worker.memory.experts.segments import Segments

# Buffers between the disk and a device whose memory the host cannot address.
STAGING_SLOTS = 8


class Consumer(Protocol):
    """Whose queued work reads the slots: a back end, or the bus to a discrete GPU."""

    def allocate_arena(self, nbytes: int) -> Tensor: ...
    def upload(self, to: Tensor, array: NDArray[Any]) -> None: ...
    def fence(self) -> int: ...
    def reached(self, fence: int) -> bool: ...
    def wait(self, fence: int) -> None: ...


class Arena:
    def __init__(self, backend: Consumer, geometry: Geometry, counters: Counters) -> None:
        self._backend = backend
        self._geometry = geometry
        self._counters = counters
        self._reader = open_reader(geometry.paths, WEIGHT_THREADS, geometry.copies)
        self._spans = geometry.spans.reshape(-1, 3, 4)
        self.segments = Segments(backend.allocate_arena, geometry)  # no read may be under way as it shrinks
        self._spare_buffers: list[NDArray[np.uint8]] = []
        self._uploads: dict[int, tuple[Tensor, NDArray[np.uint8]]] = {}
        self.reads: dict[int, Read] = {}  # by the expert's key, oldest first
        # By key, and valid while it has a slot: its matrices for the back end, and its slot for the host.
        self.addresses = np.zeros((len(self._spans), 3), np.int64)
        self.host_addresses = np.zeros(len(self._spans), np.int64)

    def startable(self, wanted: int) -> int:
        """How many of so many reads can start now."""
        staged = not self.segments.slots[0][0].host_address
        return min(wanted, STAGING_SLOTS - len(self.reads)) if staged else wanted

    def place(self, kind: int, key: int, slot: int) -> Tensor:
        target = self.segments.slots[kind][slot]
        self.addresses[key] = self._spans[key, :, 3] + target.address
        self.host_addresses[key] = target.host_address
        return target

    def start(self, kind: int, key: int, slot: int, urgent: bool) -> None:
        target, spans = self.place(kind, key, slot), self._spans[key]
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
