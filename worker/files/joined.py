"""Reads a model's file, which may lie on disk in pieces, as one run of bytes."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from pathlib import Path

from haloq.worker.errors import ModelError
from haloq.worker.files.parts import piece_paths


class JoinedFile:
    def __init__(self, descriptors: list[int]) -> None:
        self._pieces = [(descriptor, os.fstat(descriptor).st_size) for descriptor in descriptors]
        self._position = 0
        self.nbytes = sum(nbytes for _, nbytes in self._pieces)

    def read(self, nbytes: int) -> bytes:
        data = self.read_at(self._position, nbytes)
        self._position += len(data)
        return data

    def read_at(self, offset: int, nbytes: int) -> bytes:
        spans = self._spans(offset, nbytes)
        return b"".join(os.pread(descriptor, length, start) for descriptor, start, length in spans)

    def advise(self, offset: int, nbytes: int, advice: int) -> None:
        for span in self._spans(offset, nbytes):
            os.posix_fadvise(*span, advice)

    def _spans(self, offset: int, nbytes: int) -> Iterator[tuple[int, int, int]]:
        for descriptor, piece_bytes in self._pieces:
            start, end = max(offset, 0), min(offset + nbytes, piece_bytes)
            if start < end:
                yield descriptor, start, end - start
            offset -= piece_bytes


@contextmanager
def open_joined(path: Path) -> Iterator[JoinedFile]:
    """Ends where a piece is missing."""
    try:
        first, *others = piece_paths(path)
        with ExitStack() as files:
            descriptors = []
            for piece in (first, *takewhile(Path.exists, others)):
                if not stat.S_ISREG(piece.stat().st_mode):  # opening a pipe would wait for ever
                    raise ModelError(f"{piece} is not a regular file. Name a .gguf file.")
                descriptors.append(files.enter_context(piece.open("rb", buffering=0)).fileno())
            yield JoinedFile(descriptors)
    except OSError as error:
        raise ModelError(f"Cannot read the model {error.filename or path}: {error.strerror}.") from None
