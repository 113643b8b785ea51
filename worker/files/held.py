"""The files of a loaded model, which must stay as they were for as long as answers are made from them."""

import os
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from haloq.api.documents.stamps import FileStamp
from haloq.api.wire.errors import FileChangedError


class HeldFiles:
    def __init__(self, paths: Iterable[Path]) -> None:
        """Make it before the first of them is read."""
        self._stamps: dict[Path, FileStamp] = {}
        for path in paths:
            with suppress(OSError):  # reading it will say what is wrong
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                weakref.finalize(self, os.close, descriptor)
                self._stamps[path] = FileStamp(path, descriptor)

    def changed(self) -> Path | None:
        """A file that was deleted, or replaced by a rename, counts as unchanged: readers have it open."""
        return next((path for path, stamp in self._stamps.items() if stamp.has_changed()), None)

    def require_unchanged(self) -> None:
        if path := self.changed():
            raise FileChangedError(path)

    def require_in_place(self) -> None:
        """Call it once nothing more is opened by name."""
        self.require_unchanged()
        for path, stamp in self._stamps.items():
            if not stamp.has_its_name():
                raise FileChangedError(path)
