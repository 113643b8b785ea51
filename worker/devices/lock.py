"""One engine for each GPU: two would each plan for all of its memory."""

import os
import re
from functools import cache
from pathlib import Path

from haloq.worker.devices.device import Gpu
from haloq.worker.errors import BackendError
from haloq.worker.files.locks import lock_now


def hold_gpu(gpu: Gpu) -> None:
    """Until this process ends, as its HIP context does. The lock is on the device, so it binds every user."""
    try:
        _lock(gpu.render_node)
    except BlockingIOError:
        raise BackendError(
            f"the GPU at {gpu.pci_address} is in use by another haloq engine{_holder(gpu.render_node)}. "
            "Stop that one, or submit to its queue, or use --gpu or --backend cpu."
        ) from None


@cache
def _lock(node: Path) -> None:
    lock_now(node)


def _holder(node: Path) -> str:
    status = node.stat()
    file = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"
    try:
        holder = re.search(rf"FLOCK +\w+ +WRITE +([1-9]\d*) {file} ", Path("/proc/locks").read_text())
    except OSError:
        return ""
    return f" (process {holder[1]})" if holder else ""
