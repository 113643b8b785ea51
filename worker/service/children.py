"""Child processes that cannot outlive their parent, even when it gets `kill -9`."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

_PR_SET_PDEATHSIG = 1


def start_child(command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
    """Call this from the main thread: Linux ties the child to the thread that started it."""
    prctl = ctypes.CDLL(None).prctl
    parent_id = os.getpid()

    def die_with_parent() -> None:
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != parent_id:
            os._exit(1)

    # In a session of its own, the child does not see the terminal's Ctrl-C: its parent stops it in order.
    return subprocess.Popen(command, preexec_fn=die_with_parent, start_new_session=True, **options)


def python_command(module: str, *arguments: str) -> list[str]:
    # -P keeps the user's own files in the working folder from being imported.
    return [sys.executable, "-P", "-m", module, *arguments]


def describe_exit(status: int) -> str:
    return f"exit status {status}" if status >= 0 else f"signal {-status} ({signal.strsignal(-status)})"
