"""Reads files in a child process, so that one that crashes, hangs or swells a parser fails alone."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

from haloq.api.documents.content import Document, PdfPages, Piece, too_large, unreadable, worded
from haloq.api.documents.gathering import gather
from haloq.api.wire.errors import HaloqError, RequestError

MAX_MEMORY_BYTES = 2**30
MAX_PAGE_CPU_SECONDS = 30.0
_WATCH_SECONDS = 0.02
_READY, _DONE, _GONE = range(3)


class DocumentReader:
    def __init__(self, encoding: str | None = None, pdf: PdfPages = PdfPages.TEXT) -> None:
        self._options = encoding, pdf
        self._child: _Child | None = None

    def read(self, file: Path | bytes, name: str = "") -> Document:
        """`name` is for bytes. Raises `RequestError`."""
        self._child = self._child or _Child()
        try:
            return gather(self._child.pieces(file, name, *self._options))
        finally:
            if not self._child.idle:
                self.close()

    def close(self) -> None:
        if self._child:
            self._child.end()
            self._child = None


class _Child:
    def __init__(self) -> None:
        command = [sys.executable, "-P", "-m", __name__]
        self._process = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()
        if self._replies.get() != _READY:
            raise HaloqError(
                f"the process that reads documents did not start (status {self._process.wait()})"
            )
        self.idle = True

    def pieces(self, *order: Any) -> Iterator[Piece]:
        self.idle = False
        with suppress(OSError):  # its death comes as a reply
            _send(self._process.stdin, order)
        while (reply := self._next_reply()) != _DONE:
            if reply == _GONE:
                raise unreadable("the file is damaged: it crashed the reader")
            if isinstance(reply, tuple):
                self.idle = True
                raise RequestError(*reply)
            yield reply
        self.idle = True

    def end(self) -> None:
        with suppress(psutil.Error):
            self._process.kill()
        self._process.wait()
        with suppress(OSError):
            self._process.stdin.close()

    def _next_reply(self) -> Any:
        began_seconds = None
        while True:
            with suppress(queue.Empty):
                return self._replies.get(timeout=_WATCH_SECONDS)
            with suppress(psutil.Error):
                if self._process.memory_info().rss > MAX_MEMORY_BYTES:
                    raise too_large(f"reading the file takes more than {MAX_MEMORY_BYTES // 2**20:,} MiB")
                # CPU time, so that a busy machine or a slow share fails no file.
                used_seconds = sum(self._process.cpu_times()[:2])
                began_seconds = used_seconds if began_seconds is None else began_seconds
                if used_seconds - began_seconds > MAX_PAGE_CPU_SECONDS:
                    raise too_large(f"reading one page of the file takes over {MAX_PAGE_CPU_SECONDS:.0f} s")

    def _listen(self) -> None:
        with self._process.stdout as replies, suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                self._replies.put(pickle.load(replies))
        self._replies.put(_GONE)


def _send(pipe: IO[bytes], message: Any) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _serve() -> None:
    from haloq.api.documents.formats import read_file

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    # Libraries print their complaints about a file, and the result says it better.
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    sys.addaudithook(_forbid_network)
    _send(replies, _READY)
    while True:
        order = pickle.load(sys.stdin.buffer)  # the end of the pipe ends the process
        try:
            for piece in read_file(*order):
                _send(replies, piece)
        except Exception as error:
            refusal = worded(error)
            _send(replies, (refusal.message, refusal.code))
        else:
            _send(replies, _DONE)


def _forbid_network(event: str, _arguments: tuple[Any, ...]) -> None:
    if event.startswith("socket."):
        raise unreadable("a reader tried to use the network")


if __name__ == "__main__":
    _serve()
