"""Rows of a table that stays on disk, such as Engram's."""

import math
import time

import numpy as np
from numpy.typing import NDArray

from haloq.native._disk import Read
from haloq.worker.files.gguf import TensorInfo
from haloq.worker.memory.counters import Counters
from haloq.worker.memory.disk import finish, open_reader

# Each thread has one row in flight, so this bounds the reads and their bytes.
_THREADS = 32
_THREAD_BYTES = 64 * 2**10  # its stack, and the blocks that hold a row
_INDEX_BYTES = 8 + 32  # for each row of a fetch: its source, and its span
_SORT_BYTES = 80  # for each row, while a fetch starts


def row_bytes_of(info: TensorInfo) -> int:
    return info.nbytes // math.prod(info.shape[1:])


class RowFetch:
    def __init__(
        self, read: Read, rows: NDArray[np.uint8], sources: NDArray[np.intp], counters: Counters
    ) -> None:
        """`sources` has, for each row, one place at which it was asked for. Only those are read."""
        self._read = read
        self._rows = rows
        self._sources = sources
        self._counters = counters
        self._counted = False

    def result(self) -> NDArray[np.uint8]:
        """Waits for the rows, and returns them in the order in which they were asked for."""
        repeats = np.flatnonzero(self._sources != np.arange(len(self._sources)))
        started = time.perf_counter()
        self._count(finish(self._read), len(self._rows) - len(repeats))
        self._counters.read_stall_seconds += time.perf_counter() - started
        self._rows[repeats] = self._rows[self._sources[repeats]]
        return self._rows

    def cancel(self) -> None:
        self._count(self._read.cancel(), 0)

    def _count(self, read_bytes: int, rows: int) -> None:
        if not self._counted:
            self._counted = True
            self._counters.engram_reads += rows
            self._counters.engram_read_bytes += read_bytes


class RowReader:
    def __init__(self, info: TensorInfo, counters: Counters | None = None) -> None:
        self._info = info
        self._rows = math.prod(info.shape[1:])
        self._counters = counters or Counters()
        self._reader = open_reader([info.path], _THREADS)
        self.row_bytes = row_bytes_of(info)

    @staticmethod
    def memory_bytes(info: TensorInfo, pending_rows: int, fetch_rows: int) -> int:
        """With `pending_rows` in all fetches that are still held, and `fetch_rows` in the largest."""
        row_bytes = row_bytes_of(info)
        return (
            _THREADS * _THREAD_BYTES
            + pending_rows * (row_bytes + _INDEX_BYTES)
            + fetch_rows * max(row_bytes, _SORT_BYTES)
        )

    def fetch(self, row_ids: NDArray[np.int64]) -> RowFetch:
        """Starts to read. Fetches are served in order."""
        distinct, places = np.unique(row_ids.ravel(), return_inverse=True)
        sources = np.empty(len(distinct), np.intp)
        sources[places] = np.arange(len(places))  # `return_index` would take a slower sort
        if len(distinct) and not 0 <= distinct[0] <= distinct[-1] < self._rows:
            raise IndexError(f"{self._info.name} has {self._rows} rows, not {distinct[0]} to {distinct[-1]}")
        rows = np.empty((len(places), self.row_bytes), np.uint8)
        spans = np.zeros((len(distinct), 4), np.int64)
        spans[:, 1] = self._info.offset + distinct.astype(np.int64) * self.row_bytes
        spans[:, 2] = self.row_bytes
        spans[:, 3] = sources * self.row_bytes
        return RowFetch(
            self._reader.start(spans, rows.ctypes.data, rows), rows, sources[places], self._counters
        )
