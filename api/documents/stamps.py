"""Tells whether a file has been written to since a moment, so that old and new bytes are never mixed."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from haloq.api.wire.errors import FileChangedError

_T = TypeVar("_T")


class FileStamp:
    """Take it before reading, and look at it after. A write moves a file's times before it moves any byte.

    With a descriptor it follows that file, also when another takes its name. Without, it follows the name.
    """

    def __init__(self, path: Path, descriptor: int | None = None) -> None:
        self._path, self._descriptor = path, descriptor
        self._status = self._look()

    def has_changed(self) -> bool:
        before, now = self._status, self._look()
        if not (before and now):
            return False  # what is open can still be read, and opening it again will fail
        if (now.st_ino, now.st_size, now.st_mtime_ns) != (before.st_ino, before.st_size, before.st_mtime_ns):
            return True
        if now.st_ctime_ns == before.st_ctime_ns:
            return False
        # A writer can put the time of modification back. But links, rights and renaming move this time too.
        if _rights(now) == _rights(before) and self.has_its_name():
            return True
        self._status = now
        return False

    def has_its_name(self) -> bool:
        try:
            return self._status is not None and os.path.samestat(self._status, self._path.stat())
        except OSError:
            return False

    def require_unchanged(self) -> None:
        if self.has_changed():
            raise FileChangedError(self._path)

    def guard(self, items: Iterable[_T]) -> Iterator[_T]:
        """Passes on what is read from the file for as long as that is unchanged."""
        self.require_unchanged()
        try:
            for item in items:
                self.require_unchanged()
                yield item
        except Exception:
            self.require_unchanged()  # which would be the true cause
            raise
        self.require_unchanged()

    def _look(self) -> os.stat_result | None:
        try:
            return self._path.stat() if self._descriptor is None else os.fstat(self._descriptor)
        except OSError:
            return None


def _rights(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid
