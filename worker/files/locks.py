"""Locks between processes. The kernel releases one when its holder ends, however it ends."""

import fcntl
import os
from pathlib import Path


def lock_now(path: Path) -> int:
    """Returns the descriptor that holds the lock. Raises `BlockingIOError` if another has it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
