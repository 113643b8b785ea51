"""Random operands that are the same on any back end."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from haloq.native import Backend, Pages, Tensor, Type, row_bytes
from haloq.worker.files.random_blocks import random_values

_TYPES = {"f": Type.F32, "i": Type.I32}
_MARGIN_COLUMNS = 3


class Operands:
    """`keep` picks some of a case's rows, in ascending order, to run them as another batch."""

    def __init__(self, backend: Backend, keep: slice = slice(None), seed: int = 0) -> None:
        self.backend = backend
        self.random = np.random.default_rng(seed)
        self.keep = keep
        self._wholes: dict[int, Tensor] = {}
        self._held: list[Tensor] = []  # some are known to an operation only by their address

    def normal(self, rows: int, width: int, deviation: float = 1) -> NDArray[np.float32]:
        return self.random.standard_normal((rows, width), np.float32) * np.float32(deviation)

    def empty(self, type: Type, rows: int, width: int) -> Tensor:
        self._held.append(self.backend.allocate(rows * row_bytes(type, width)).view(type, rows, width))
        return self._held[-1]

    def tensor(self, values: ArrayLike) -> Tensor:
        """F32 or I32 rows. They are strided, so a kernel that writes past their end shows in `read`."""
        array = np.asarray(values)
        array = array.astype(f"{array.dtype.kind}4").reshape(len(array), -1)
        padded = np.pad(array, ((0, 0), (0, _MARGIN_COLUMNS)))
        whole = self.empty(_TYPES[array.dtype.kind], *padded.shape)
        self.backend.upload(whole, padded)
        self._wholes[whole.address] = whole
        return whole.columns(0, array.shape[1])

    def rows(self, values: ArrayLike) -> Tensor:
        """An operand that has one row for each row of the batch."""
        return self.tensor(np.asarray(values)[self.keep])

    def input(self, rows: int, width: int, deviation: float = 1) -> Tensor:
        return self.rows(self.normal(rows, width, deviation))

    def output(self, rows: int, width: int, dtype: type = float) -> Tensor:
        return self.rows(np.full((rows, width), 77, dtype))

    def packed(self, type: Type, values: NDArray[np.float32]) -> Tensor:
        tensor = self.empty(type, *values.shape)
        self.backend.pack(tensor, self.tensor(values))
        return tensor

    def weights(self, type: Type, rows: int, width: int) -> Tensor:
        """In the arena, as a model's are."""
        chunks = random_values(self.random, type.name, rows * width, width**-0.5)
        self._held.append(self.backend.allocate_arena(rows * row_bytes(type, width)).view(type, rows, width))
        self.backend.upload(self._held[-1], np.concatenate([chunk.reshape(-1) for chunk in chunks]))
        return self._held[-1]

    def addresses(self, values: ArrayLike) -> Tensor:
        array = np.asarray(values, np.int64)
        self.backend.upload(table := self.empty(Type.I64, *array.shape), array)
        return table

    def grouped(
        self, ids: ArrayLike, experts: int, tally: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The pairs, places and starts of these choices."""
        chosen = self.tensor(ids)
        pairs, places = self.tensor(np.full(np.size(ids), -1)), self.tensor(np.full(np.shape(ids), -1))
        starts = self.tensor(np.full((1, experts + 1), -1))
        self.backend.group_pairs(pairs, places, starts, chosen, tally)
        return pairs, places, starts

    def page_table(self, entries: Tensor, sequences: int, page_entries: int) -> Tensor:
        """Deals the entries out evenly, with each sequence's pages in reverse order."""
        pages = np.arange(entries.rows // page_entries).reshape(sequences, -1)[:, ::-1]
        return self.addresses(entries.address - 64 + pages * entries.slice(0, page_entries).nbytes)

    def pages(self, table: Tensor, owners: Sequence[int], page_entries: int, width: int, type: Type) -> Pages:
        starts = np.searchsorted(owners, np.arange(table.rows + 1))
        return Pages(table, self.tensor(starts), self.tensor(owners), 64, page_entries, width, type)

    def read(self, tensor: Tensor) -> NDArray[Any]:
        return self.backend.download(self._wholes.get(tensor.address, tensor))
