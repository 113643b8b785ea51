"""Where the HIP runtime is, found without loading it."""

import ctypes.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path

# AMD's wheels have no unversioned name.
_NAMES = ("libamdhip64.so.7", "libamdhip64.so.8", "libamdhip64.so")


def find_runtime() -> str | None:
    """A path or name for `dlopen`. HALOQ_HIP_LIBRARY, if set, is the only one tried."""
    if chosen := os.environ.get("HALOQ_HIP_LIBRARY"):
        return chosen if Path(chosen).is_file() else None
    for folder in _folders():
        for name in _NAMES:
            if os.path.isfile(folder / name):  # noqa: PTH113 (Path.is_file raises in an unreadable folder)
                return str(folder / name)
    return ctypes.util.find_library("amdhip64")


def _folders() -> Iterator[Path]:
    yield from (Path(entry) / "_rocm_sdk_core/lib" for entry in sys.path if entry)
    for root in filter(None, (os.environ.get("ROCM_PATH"), "/opt/rocm")):
        yield Path(root) / "lib"
        yield from sorted(Path(root).glob("core-*/lib"), reverse=True)
    yield from map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")))
