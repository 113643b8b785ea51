"""A run's handle on its one worker."""

import pickle
import subprocess
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from haloq.api.wire.errors import HaloqError
from haloq.worker.service.children import describe_exit, python_command, start_child

if TYPE_CHECKING:
    from haloq.worker.service.settings import WorkerSettings

MOST_STARTS = 4
EXIT_REFUSED = 2  # the worker has then written the reason to its standard output
_STOP_SECONDS = 10.0


class LocalWorker:
    """Its processes start at once, and do their imports. They load nothing until `keep_running`."""

    def __init__(self) -> None:
        self._starts = 0
        self._log_copier: threading.Thread | None = None  # set once the process has its settings
        self._process = self._start()

    def keep_running(self, settings: "WorkerSettings", log_path: Path) -> None:
        """Also after it was killed. Raises `HaloqError` with its message if it cannot work."""
        if self._log_copier and (status := self._process.poll()) is not None:
            self._log_copier.join(_STOP_SECONDS)
            if status == EXIT_REFUSED:
                assert self._process.stdout
                message = self._process.stdout.read().decode(errors="replace")
                has_trace = log_path.is_file() and b"  File " in log_path.read_bytes()
                raise HaloqError(f"{message}: see {log_path}" if has_trace else message)
            if self._starts >= MOST_STARTS:
                raise HaloqError(f"the worker ended with {describe_exit(status)}: see {log_path}")
            self._process, self._log_copier = self._start(), None
        if not self._log_copier:
            self._log_copier = threading.Thread(target=self._copy_log, args=[log_path], daemon=True)
            self._log_copier.start()
            assert self._process.stdin
            with suppress(BrokenPipeError), self._process.stdin as pipe:
                pickle.dump(settings, pipe)

    def close(self) -> None:
        self._process.terminate()
        if self._log_copier:
            self._log_copier.join(_STOP_SECONDS)  # the log ends when the worker and its engine have
        self._process.kill()
        self._process.wait()

    def _start(self) -> "subprocess.Popen[bytes]":
        self._starts += 1
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return start_child(python_command("haloq.worker.service.local.worker_child"), **pipes)

    def _copy_log(self, path: Path) -> None:
        """The worker starts before the run knows its folder, so it logs to a pipe."""
        assert self._process.stderr
        with suppress(OSError):
            if self._starts == 1:
                path.write_bytes(b"")
        with self._process.stderr as lines:
            for line in lines:
                with suppress(OSError), path.open("ab") as log:  # a full disk must not block the worker
                    log.write(line)
