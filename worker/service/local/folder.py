"""Where a run keeps its Redis, journal and log. A run is known by its output file."""

import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from haloq.api.wire.errors import HaloqError
from haloq.worker.files.folders import home_folder
from haloq.worker.files.locks import lock_now
from haloq.worker.service.local.journal import KEEP_SECONDS


def folder_of(name: str) -> Path:
    return home_folder() / "runs" / hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


@contextmanager
def run_folder(name: str, fresh: bool) -> Iterator[Path]:
    """Locked while it is in use. `fresh` empties it first."""
    folder = folder_of(name)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise HaloqError(
            f"cannot create {folder}: {error.strerror}. Set HALOQ_HOME to another place"
        ) from None
    try:
        lock = lock_now(folder)
    except BlockingIOError:
        raise HaloqError(f"another `haloq run` is writing {name}: wait for it, or stop it") from None
    try:
        os.utime(folder)
        _remove_forgotten(folder.parent)
        for entry in folder.iterdir() if fresh else ():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        yield folder
    finally:
        os.close(lock)


def _remove_forgotten(runs: Path) -> None:
    for folder in runs.iterdir():
        with suppress(OSError):  # in use, or already gone
            if folder.stat().st_mtime < time.time() - KEEP_SECONDS:
                lock = lock_now(folder)
                shutil.rmtree(folder, ignore_errors=True)
                os.close(lock)
