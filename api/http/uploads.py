"""The files that were dropped on the page. Their names on disk are ours, never a request's."""

import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from haloq.api.http.errors import CallError

UPLOAD_ID = r"^[0-9a-f]{24}(\.[a-z0-9]{1,12})?$"
UNUSED_SECONDS = 86400
_SPARE_DISK_BYTES = 2**30
_SUFFIX = re.compile(r"\.[a-z0-9]{1,12}\Z")  # readers go by it where the content does not tell


def job_file_name(batch_id: str) -> str:
    return f"{batch_id}.job"


class Uploads:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, upload_id: str) -> Path:
        return self.folder / upload_id

    def has_job(self, batch_id: str) -> bool:
        return self.path(job_file_name(batch_id)).exists()

    @contextmanager
    def adding(self, name: str) -> Iterator[tuple[str, Callable[[bytes], None]]]:
        """The new file's id, and a way to write to it. Nothing stays of one that broke off."""
        suffix = _SUFFIX.search(name.lower())
        upload_id = secrets.token_hex(12) + (suffix[0] if suffix else "")
        try:
            with self.writing(upload_id) as write:
                yield upload_id, write
        except BaseException:
            self.remove([upload_id])
            raise

    @contextmanager
    def writing(self, name: str) -> Iterator[Callable[[bytes], None]]:
        def write(block: bytes) -> None:
            disk = shutil.disk_usage(self.folder)
            if disk.free - len(block) < min(_SPARE_DISK_BYTES, disk.total // 20):
                raise CallError(507, "the server's disk is nearly full: delete old batches", "storage_full")
            file.write(block)

        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self.path(name).open("wb") as file:
                yield write
        except OSError as error:
            message = f"the server cannot keep files in {self.folder}: {error.strerror}. Set its HALOQ_HOME"
            raise CallError(507, message, "storage_unavailable") from None

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(OSError):
                self.path(name).unlink()

    def keep(self, name: str) -> None:
        with suppress(OSError):
            os.utime(self.path(name))

    def remove_unused(self, used: Container[str]) -> None:
        oldest = time.time() - UNUSED_SECONDS
        with suppress(OSError):
            old = [path.name for path in self.folder.iterdir() if path.stat().st_mtime < oldest]
            self.remove(name for name in old if name not in used)
