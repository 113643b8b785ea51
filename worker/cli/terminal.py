"""What is told to the user goes to standard error. Standard output is for data."""

import io
import os
import sys
from typing import Any


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """Users' text must not steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def secure_streams() -> None:
    """Work goes on when its messages can no longer be shown, and data is written whole or fails."""
    while (descriptor := os.open(os.devnull, os.O_RDONLY)) <= 2:
        pass  # it was closed, and the next file that we opened would have taken its place
    os.close(descriptor)
    if sys.stdin is None:
        sys.stdin = os.fdopen(0, closefd=False)
    if sys.stderr is sys.__stderr__ and sys.platform != "win32":
        messages = io.BufferedWriter(_Messages(2, "w", closefd=False))
        encoding = sys.stderr.encoding if sys.stderr else None
        sys.stderr = io.TextIOWrapper(messages, encoding, "backslashreplace", line_buffering=True)
    if sys.stdout is None or isinstance(getattr(sys.stdout, "buffer", None), io.RawIOBase):
        sys.stdout = os.fdopen(1, "w", buffering=1, closefd=False)  # without a buffer, a write may be short
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack a letter of a file's name


def drop_standard_output() -> None:
    """After it has failed. Or the last flush would fail again, with Python's own words."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


class _Messages(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)
