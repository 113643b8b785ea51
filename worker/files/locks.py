"""Locks between processes. The kernel releases one when its holder ends, however it ends."""

import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def lock_now(path: Path) -> int:
    """Returns the descriptor that holds the lock. Raises `BlockingIOError` if another has it."""
    # Not filelock: this locks folders and devices, which it would try to open for writing.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


@contextmanager
def taking_turns(path: Path, task: str) -> Iterator[None]:
    """Says so if it has to wait. `task` reads like "downloads model.gguf"."""
    from filelock import FileLock, Timeout  # the hub's client takes the same locks with it

    lock = FileLock(path)
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        print(f"Waiting for another process that {task}", file=sys.stderr)
        held = lock.acquire()
    with held:
        yield
