"""A step's temporaries. They come out of one planned block, so a step allocates nothing."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from haloq.native import Backend, Tensor, Type

_ALIGNMENT = 256
_TYPES: dict[np.dtype[Any], Type] = {
    np.dtype(np.uint8): Type.U8,
    np.dtype(np.float32): Type.F32,
    np.dtype(np.int32): Type.I32,
    np.dtype(np.int64): Type.I64,
}


def aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def view_like(block: Tensor, array: NDArray[Any], offset: int) -> Tensor:
    """A one-dimensional array becomes a column."""
    return block.view(_TYPES[array.dtype], len(array), array.shape[1] if array.ndim > 1 else 1, offset)


class Scratch:
    """Work is queued in order, so a piece can be handed out again as soon as its scope ends."""

    def __init__(self, backend: Backend, nbytes: int) -> None:
        self._backend = backend
        self._block = backend.allocate(nbytes)
        self.used_bytes = 0

    def take(self, rows: int, width: int, type: Type = Type.F32) -> Tensor:
        tensor = self._block.view(type, rows, width, self.used_bytes)
        self.used_bytes += aligned(tensor.nbytes)
        return tensor

    def put(self, array: NDArray[Any]) -> Tensor:
        tensor = view_like(self._block, array, self.used_bytes)
        self.used_bytes += aligned(array.nbytes)
        self._backend.upload(tensor, array)
        return tensor

    def scope(self) -> "_Scope":
        return _Scope(self)


class _Scope:
    """A class, since a decode step enters hundreds and `contextmanager` takes four times as long."""

    __slots__ = ("_before", "_scratch")

    def __init__(self, scratch: Scratch) -> None:
        self._scratch, self._before = scratch, scratch.used_bytes

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._scratch.used_bytes = self._before
