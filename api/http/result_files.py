"""The output file and the error file of a finished batch."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import cast, get_args

from haloq.api.http.objects import result_file_id
from haloq.api.store.batches import Batches
from haloq.api.store.files import File
from haloq.api.store.spool_file import SpoolFile
from haloq.api.wire.errors import HaloqError, NotFoundError, StoreError
from haloq.api.wire.status import Batch, ResultKind

_ID = re.compile(r"file-([0-9a-f]{24})-(output|errors)")
_BLOCK_BYTES = 2**18


@dataclass(frozen=True)
class ResultFile:
    id: str
    batches: Batches
    batch: Batch
    kind: ResultKind

    @classmethod
    def find(cls, batches: Batches, file_id: str) -> "ResultFile | None":
        """`None` if the id is not of this kind."""
        if not (match := _ID.fullmatch(file_id)):
            return None
        for file in cls.of(batches, batches.status(f"batch_{match[1]}")):
            if file.id == file_id:
                return file
        raise NotFoundError(f"there is no file {file_id}")

    @staticmethod
    def created_at_of(batches: Batches, file_id: str) -> float | None:
        """Also of a deleted one. `None` if the id is not of this kind."""
        match = _ID.fullmatch(file_id)
        return batches.status(f"batch_{match[1]}").finished_at if match else None

    @classmethod
    def of(cls, batches: Batches, batch: Batch) -> Iterator["ResultFile"]:
        for kind in get_args(ResultKind):
            if kind not in batch.discarded and (file_id := result_file_id(batch, kind)):
                yield cls(file_id, batches, batch, kind)

    @property
    def created_at(self) -> float:
        return cast(float, self.batch.finished_at)

    def describe(self) -> File:
        try:
            size_bytes = _size_bytes(self.batches, self.batch.id, self.kind, self.created_at)
        except StoreError:
            raise
        except HaloqError:  # it must not fail the list of all the others
            size_bytes = 0
        expires_at = self.created_at + self.batch.keep_seconds
        filename = f"{self.batch.id}_{self.kind}.jsonl"
        return File(self.id, filename, "batch_output", size_bytes, self.created_at, expires_at)

    def content(self) -> Iterator[bytes]:
        """What is known to be missing is an error now, while the client can still be told."""
        path = self.batches.spool_path(self.batch.id)
        if self.batch.moved_to and not (path and SpoolFile(path).exists()):
            raise NotFoundError(f"{self.id} outgrew Redis, and was moved to {self.batch.moved_to}")
        return self._blocks()

    def _blocks(self) -> Iterator[bytes]:
        block = bytearray()
        for piece in _pieces(self.batches, self.batch.id, self.kind):
            block += piece
            if len(block) >= _BLOCK_BYTES:
                yield bytes(block)
                block.clear()
        yield bytes(block)


def _pieces(batches: Batches, batch_id: str, kind: ResultKind) -> Iterator[bytes]:
    return (piece for result in batches.results(batch_id, kind) for piece in result.output_pieces())


@lru_cache(maxsize=2**15)
def _size_bytes(batches: Batches, batch_id: str, kind: ResultKind, finished_at: float) -> int:
    """A retry changes the file, and `finished_at` with it."""
    return sum(map(len, _pieces(batches, batch_id, kind)))
