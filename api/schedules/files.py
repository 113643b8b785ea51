"""A schedule's result files. Each appears whole, by a rename."""

import glob
import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from haloq.api.sources.layout import Layout
from haloq.api.sources.outputs import format_of, format_writer
from haloq.api.wire.errors import HaloqError
from haloq.api.wire.results import Result


def create_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise HaloqError(f"cannot create the output folder {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise HaloqError(f"the output folder {folder} is read-only")


def write_atomically(path: Path, layout: Layout, results: Iterable[Result]) -> None:
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with partial.open("wb") as file:
            with format_writer(file, layout, format_of(path.name)) as write:
                for result in results:
                    write(result)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise HaloqError(
            f"cannot write {path.name} to the output folder {path.parent}: {error.strerror}"
        ) from None
    finally:
        with suppress(OSError):
            for leftover in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}"):  # of a crash too
                leftover.unlink()
    with suppress(OSError):  # not every system can sync a folder
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
