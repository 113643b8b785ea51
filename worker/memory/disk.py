"""The native reader, for the files of a model."""

import mmap
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from haloq.native._disk import Read, Reader
from haloq.worker.errors import ModelError
from haloq.worker.files.parts import piece_paths

# Large reads fill an NVMe disk's queue with this many threads.
WEIGHT_THREADS = 8


def open_reader(paths: Sequence[Path], threads: int, copies: Sequence[Mapping[Path, Path]] = ()) -> Reader:
    """Each of the `copies` names a file that equals each path, and gets so many threads of its own."""
    files = [*paths, *(copy[path] for copy in copies for path in paths)]
    try:
        pieces = [[os.fsencode(piece) for piece in piece_paths(path)] for path in files]
        return Reader(pieces, threads, copies=1 + len(copies))
    except OSError as error:
        raise ModelError(str(error)) from None


def finish(read: Read) -> int:
    try:
        return read.finish()
    except OSError as error:
        raise ModelError(str(error)) from None


def host_buffer(nbytes: int) -> NDArray[np.uint8]:
    """Starts at a block, and goes back to the system when it is dropped."""
    return np.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE), np.uint8)
