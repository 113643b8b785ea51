"""One engine for each GPU: two would each plan for all of its memory."""

import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from haloq.worker.devices.choice import Gpu
from haloq.worker.devices.device import system_path
from haloq.worker.errors import BackendError
from haloq.worker.files.locks import lock_now


@cache
def _lock(path: Path) -> None:
    try:
        lock_now(path)
    except BlockingIOError:
        raise BackendError(f"is in use by another haloq engine{_holder(path)}") from None


def hold_gpu(gpu: Gpu) -> None:
    """Until this process ends, as its context does. The lock is on the device, so it binds every user."""
    try:
        try:
            _lock(gpu.node or _lock_file(gpu))
        except OSError:  # WSL has no such device, and sandboxes do not lock devices
            _lock(_lock_file(gpu))
    except BackendError as error:
        raise BackendError(
            f"the GPU at {gpu.address} {error}. "
            "Stop that one, or submit to its queue, or use --gpu or --backend cpu."
        ) from None
    except OSError as error:
        raise BackendError(f"the GPU at {gpu.address} cannot be locked: {error}") from None


def _lock_file(gpu: Gpu) -> Path:
    path = system_path(f"/tmp/haloq-{gpu.address}.lock")
    with suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o444)  # so that every user can lock it
    return path


def _holder(path: Path) -> str:
    status = path.stat()
    file = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"
    try:
        holder = re.search(rf"FLOCK +\w+ +WRITE +([1-9]\d*) {file} ", Path("/proc/locks").read_text())
    except OSError:
        return ""
    return f" (process {holder[1]})" if holder else ""
