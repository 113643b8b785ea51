"""Parallel reads that bypass the page cache. Waits release the GIL."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

BLOCK_BYTES: int
PIECE_BYTES: int  # what a thread reads at a time, and the most that its own buffer takes

class Read:
    """Dropping one cancels it."""

    @property
    def done(self) -> bool: ...
    def finish(self) -> int:
        """Waits, and returns the bytes that came from the disk. Raises OSError if the target is not whole."""
    def cancel(self) -> int:
        """Returns, with the bytes that came from the disk, once nothing more will be written."""

class Reader:
    def __init__(
        self, files: Sequence[Sequence[bytes]], threads: int, direct: bool = True, copies: int = 1
    ) -> None:
        """Each file is the paths of its pieces, which most have only one of.

        With several `copies`, the files are listed once for each disk, which gets `threads` of its own.
        """
    @property
    def direct(self) -> bool:
        """False if a file is read through the page cache, from which its pages are dropped again."""
    def start(
        self, spans: NDArray[np.int64], base: int, owner: object, in_place: bool = False, urgent: bool = False
    ) -> Read:
        """Each span is (index of the file, offset, bytes, target), and lands at the address `base + target`.

        `owner` keeps that memory alive. With `in_place` the disk writes it directly, and also the rest of
        each span's first and last block, so an address must lie in its block as its offset does.
        Reads are served in order, the urgent ones first.
        """
    def wait_for_any(self, reads: Sequence[Read]) -> None: ...
