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

from haloq.api.documents.content import (
    MAX_PAGES_BYTES,
    MAX_TEXT_CHARACTERS,
    Document,
    Image,
    Note,
    Piece,
    Place,
    too_large,
    unreadable,
)
from haloq.api.documents.encodings import tidy
from haloq.api.wire.errors import HaloqError, RequestError

MAX_MEMORY_BYTES = 2**30
MAX_PAGE_CPU_SECONDS = 30.0
_WATCH_SECONDS = 0.02
_READY, _DONE, _GONE = range(3)


class DocumentReader:
    def __init__(self, encoding: str | None = None) -> None:
        self._encoding = encoding
        self._child: _Child | None = None

    def read(self, path: Path) -> Document:
        """Raises `RequestError`."""
        self._child = self._child or _Child()
        try:
            return _gather(self._child.pieces(path, self._encoding))
        finally:
            if not self._child.idle:
                self.close()

    def close(self) -> None:
        if self._child:
            self._child.end()
            self._child = None


def _gather(pieces: Iterator[Piece]) -> Document:
    document = Document()
    texts: list[str] = []
    characters = image_bytes = 0
    for piece in pieces:
        if isinstance(piece, Note):
            document.notes.append(piece.text)
        elif isinstance(piece, Place):
            document.places.append((characters + 2 * bool(texts), piece))
        elif isinstance(piece, Image):
            document.parts += ["\n\n".join(texts), piece] if texts else [piece]
            texts, image_bytes = [], image_bytes + len(piece.data)
        elif text := tidy(piece):
            characters += len(text) + 2 * bool(texts)
            texts.append(text)
        if characters > MAX_TEXT_CHARACTERS:
            raise too_large(f"the file has more than {MAX_TEXT_CHARACTERS:,} characters: split it")
        if image_bytes > MAX_PAGES_BYTES:
            raise too_large(f"its scanned pages take more than {MAX_PAGES_BYTES // 2**20} MiB: split it")
    document.parts += ["\n\n".join(texts)] if texts else []
    if not document.parts:
        raise RequestError("the file is empty: it has no text and no image", "empty_file")
    return document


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

    def pieces(self, path: Path, encoding: str | None) -> Iterator[Piece]:
        self.idle = False
        with suppress(OSError):  # its death comes as a reply
            _send(self._process.stdin, (path, encoding))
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
    from haloq.api.documents.formats import read_pieces

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    # Libraries print their complaints about a file, and the result says it better.
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    _send(replies, _READY)
    while True:
        path, encoding = pickle.load(sys.stdin.buffer)  # the end of the pipe ends the process
        try:
            for piece in read_pieces(path, encoding):
                _send(replies, piece)
        except Exception as error:  # a parser can fail in any way
            refusal = _worded(error)
            _send(replies, (refusal.message, refusal.code))
        else:
            _send(replies, _DONE)


def _worded(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, OSError) and error.strerror:
        return unreadable(f"cannot read the file: {error.strerror}")
    return unreadable(f"the file is damaged ({type(error).__name__}: {str(error)[:200]})")


if __name__ == "__main__":
    _serve()
