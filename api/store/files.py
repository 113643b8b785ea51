"""Uploaded files. They are in Redis, so that a server keeps nothing of its own."""

import json
import re
import secrets
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import IO

from haloq.api.store.connection import Connection
from haloq.api.wire.errors import NotFoundError, StoreError

_CHUNK_BYTES = 2**20
_UPLOAD_SECONDS = 3600  # the chunks of an upload that broke off go after this
_CURSOR_SECONDS = 3600
_FILE_ID = re.compile(r"file-[0-9a-f]{24}")


@dataclass(frozen=True)
class File:
    id: str
    filename: str
    purpose: str
    size_bytes: int
    created_at: float
    expires_at: float


class Files:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def add(self, content: IO[bytes], filename: str, keep_seconds: int) -> File:
        file_id = f"file-{secrets.token_hex(12)}"
        key, size_bytes = _key(file_id), 0
        try:
            while block := content.read(_CHUNK_BYTES):
                chunk = zlib.compress(block, 1)
                self._connection.require_room(len(chunk))
                with self._connection.commands() as redis:
                    redis.pipeline().hset(key, size_bytes, chunk).expire(key, _UPLOAD_SECONDS).execute()
                size_bytes += len(block)
        except StoreError:
            with suppress(StoreError), self._connection.commands() as redis:
                redis.delete(key)
            raise
        with self._connection.commands() as redis:
            seconds, microseconds = redis.time()
            now = seconds + microseconds / 1e6
            file = File(file_id, filename, "batch", size_bytes, now, now + keep_seconds)
            steps = redis.pipeline().hset(key, "file", json.dumps(asdict(file))).expire(key, keep_seconds)
            steps.zadd("haloq:files", {file_id: file.expires_at})
            steps.zremrangebyscore("haloq:files", "-inf", now).execute()
        return file

    def get(self, file_id: str) -> File:
        with self._connection.commands() as redis:
            record = redis.hget(_key(file_id), "file")
        if record is None:
            raise NotFoundError(f"there is no file {file_id}: it may have expired or been deleted")
        return File(**json.loads(record))

    def content(self, file: File) -> Iterator[bytes]:
        offset = 0
        while offset < file.size_bytes:
            with self._connection.commands() as redis:
                chunk = redis.hget(_key(file.id), offset)
            if chunk is None:
                raise NotFoundError(f"{file.id} was deleted while it was being read")
            yield (block := zlib.decompress(chunk))
            offset += len(block)

    def all(self) -> Iterator[File]:
        with self._connection.commands() as redis:
            ids = redis.zrange("haloq:files", 0, -1)
        for file_id in ids:
            with suppress(NotFoundError):
                yield self.get(file_id.decode())

    def delete(self, file: File) -> None:
        with self._connection.commands() as redis:
            redis.zrem("haloq:files", file.id)
            redis.delete(_key(file.id))
            redis.set(f"{_key(file.id)}:deleted", repr(file.created_at), ex=_CURSOR_SECONDS)

    def created_at(self, file_id: str) -> float:
        """Also of a file that was just deleted, since a client that deletes as it lists pages from it."""
        with self._connection.commands() as redis:
            remembered = redis.get(f"{_key(file_id)}:deleted")
        return float(remembered) if remembered else self.get(file_id).created_at


def _key(file_id: str) -> str:
    if not _FILE_ID.fullmatch(file_id):
        raise NotFoundError(f"there is no file {file_id[:64]!r}")
    return f"haloq:file:{file_id}"
