"""The worker's handle on one engine child. No call waits for the child, which may be stuck."""

from __future__ import annotations

import queue
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import IO, TYPE_CHECKING

from haloq.worker.service.children import python_command, start_child

if TYPE_CHECKING:  # a run starts its engine before all slow imports
    from haloq.worker.service import messages


@dataclass(frozen=True)
class Exited:
    """The last event of each child. Its memory and its GPU are free."""

    status: int


class EngineProcess:
    def __init__(self, log: IO[str] | None = None) -> None:
        """The child does its imports, and waits for `begin`. By default it logs where we do."""
        log = log or sys.stderr
        ours, theirs = socket.socketpair()
        with theirs:
            command = python_command("haloq.worker.service.engine_child", str(theirs.fileno()))
            self._process = start_child(
                command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._pipe = Connection(ours.detach())
        self._outbox: queue.SimpleQueue[messages.ToEngine | None] = queue.SimpleQueue()

    def begin(self, load: messages.Load, on_event: Callable[[messages.FromEngine | Exited], None]) -> None:
        """`on_event` is called from another thread."""
        self._outbox.put(load)
        threading.Thread(target=self._write, daemon=True).start()
        threading.Thread(target=self._read, args=[on_event], daemon=True).start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def send(self, message: messages.ToEngine) -> None:
        self._outbox.put(message)

    def kill(self) -> None:
        self._process.kill()

    def _write(self) -> None:
        with suppress(OSError):
            for message in iter(self._outbox.get, None):
                self._pipe.send(message)

    def _read(self, on_event: Callable[[messages.FromEngine | Exited], None]) -> None:
        with suppress(EOFError, OSError):
            while True:
                on_event(self._pipe.recv())
        self._outbox.put(None)
        on_event(Exited(self._process.wait()))
