"""Loads the weights that stay in memory."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from haloq.native import Backend, Tensor, Type
from haloq.native._disk import Read
from haloq.worker.files.gguf import TensorInfo
from haloq.worker.memory.disk import WEIGHT_THREADS, finish, host_buffer, open_reader

_ALIGNMENT = 64
_ARENA_BYTES = 2**30
_CHUNK_BYTES = 4 * 2**20
_CHUNKS_IN_FLIGHT = 8


def dense_bytes(infos: Mapping[str, TensorInfo]) -> int:
    return sum(_padded_bytes(info) for info in set(infos.values()))


def load_dense(
    backend: Backend, infos: Mapping[str, TensorInfo], on_bytes: Callable[[int], None] | None = None
) -> dict[str, Tensor]:
    """A tensor's width is its first axis. One that is listed under two names is loaded once."""
    distinct = sorted(set(infos.values()), key=lambda info: (info.path, info.offset))
    tensors: dict[TensorInfo, Tensor] = {}
    for members in _arenas(distinct):
        arena, offset = backend.allocate_arena(sum(map(_padded_bytes, members))), 0
        for info in members:
            tensors[info] = arena.view(Type[info.type], math.prod(info.shape[1:]), info.shape[0], offset)
            offset += _padded_bytes(info)
    _fill(backend, tensors, on_bytes)
    return {name: tensors[info] for name, info in infos.items()}


def _padded_bytes(info: TensorInfo) -> int:
    return -(-info.nbytes // _ALIGNMENT) * _ALIGNMENT


def _arenas(infos: list[TensorInfo]) -> Iterator[list[TensorInfo]]:
    members: list[TensorInfo] = []
    used_bytes = 0
    for info in infos:
        if members and used_bytes + info.nbytes > _ARENA_BYTES:
            yield members
            members, used_bytes = [], 0
        members.append(info)
        used_bytes += _padded_bytes(info)
    if members:
        yield members


def _fill(
    backend: Backend, tensors: Mapping[TensorInfo, Tensor], on_bytes: Callable[[int], None] | None
) -> None:
    paths = sorted({info.path for info in tensors})
    reader = open_reader(paths, WEIGHT_THREADS)
    pending: deque[tuple[Read, Tensor, NDArray[np.uint8] | None]] = deque()
    spare_buffers: list[NDArray[np.uint8]] = []

    def land_oldest() -> None:
        read, chunk, staging = pending.popleft()
        finish(read)
        if staging is not None:
            backend.upload(chunk, staging[: chunk.nbytes])
            spare_buffers.append(staging)
        if on_bytes:
            on_bytes(chunk.nbytes)

    for info, tensor in tensors.items():
        for start in range(0, info.nbytes, _CHUNK_BYTES):
            chunk = tensor.view(Type.U8, 1, min(_CHUNK_BYTES, info.nbytes - start), start)
            staging = None
            if not chunk.host_address:
                staging = spare_buffers.pop() if spare_buffers else host_buffer(_CHUNK_BYTES)
            address = chunk.host_address if staging is None else staging.ctypes.data
            span = np.array([[paths.index(info.path), info.offset + start, chunk.nbytes, 0]])
            pending.append((reader.start(span, address, (chunk, staging)), chunk, staging))
            if len(pending) == _CHUNKS_IN_FLIGHT:
                land_oldest()
    while pending:
        land_oldest()
