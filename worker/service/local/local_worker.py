"""A run's one worker. It is a thread of the command, since another process would repeat all its imports.

Each part is imported as late as it can be, so that the engine loads first.
"""

import os
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from haloq.api.wire.errors import HaloqError
from haloq.worker.service.engine_process import EngineProcess

if TYPE_CHECKING:
    from haloq.api.wire.status import Worker
    from haloq.worker.service.dispatcher import Dispatcher
    from haloq.worker.service.settings import WorkerSettings
    from haloq.worker.service.supervisor import Supervisor

_STOP_SECONDS = 10.0


class LocalWorker:
    """Its engine starts at once, and does its imports. It loads nothing until `keep_running`."""

    def __init__(self) -> None:
        # The engine starts before the run knows its folder, so it logs to a pipe.
        self._log_reader, log_writer = os.pipe()
        self._log = os.fdopen(log_writer, "w")
        self._engine = EngineProcess(self._log)
        self._supervisor: Supervisor | None = None
        self._dispatcher: Dispatcher | None = None
        self._threads: list[threading.Thread] = []
        self._error: Exception | None = None

    def assign(self, settings: "WorkerSettings", log_path: Path) -> None:
        self._settings, self._log_path = settings, log_path

    def keep_running(self) -> None:
        """After `assign`. Raises `HaloqError` with its message if it cannot work."""
        if self._error:
            self.close()  # the log is then whole
            has_trace = self._log_path.is_file() and b"  File " in self._log_path.read_bytes()
            raise HaloqError(f"{self._error}: see {self._log_path}" if has_trace else str(self._error))
        if not self._dispatcher:
            self._start()

    def fingerprint(self) -> str | None:
        """If it runs. Its engine works that out first of all."""
        while self._supervisor and not self._supervisor.fingerprint:
            self.keep_running()
            time.sleep(0.01)
        return self._supervisor.fingerprint if self._supervisor else None

    @property
    def record(self) -> "Worker | None":
        return self._dispatcher.metrics.vitals.worker if self._dispatcher else None

    def has_stored_results(self) -> bool:
        """Since the last call."""
        if not (self._dispatcher and self._dispatcher.has_stored.is_set()):
            return False
        self._dispatcher.has_stored.clear()
        return True

    def close(self) -> None:
        if self._dispatcher:
            self._dispatcher.request_stop()
        else:
            self._engine.kill()
        while self._threads:
            self._threads.pop().join(_STOP_SECONDS)

    def _start(self) -> None:
        from haloq.worker.service.logs import divert_worker_log
        from haloq.worker.service.supervisor import Supervisor

        divert_worker_log(self._log)
        self._supervisor = supervisor = Supervisor(
            self._settings, self._engine, partial(EngineProcess, self._log)
        )
        supervisor.tend()
        from haloq.worker.service.dispatcher import Dispatcher

        # Nobody else can reach a run's Redis, so its tasks are plain threads, and Celery is never loaded.
        self._dispatcher = dispatcher = Dispatcher(supervisor)
        for work in (self._copy_log, partial(self._dispatch, dispatcher)):
            (thread := threading.Thread(target=work, daemon=True)).start()
            self._threads.append(thread)

    def _dispatch(self, dispatcher: "Dispatcher") -> None:
        from haloq.worker.service.logs import divert_worker_log, worker_failure

        try:
            dispatcher.run()
        except Exception as error:
            self._error = worker_failure(error)
        finally:
            divert_worker_log(None)
            self._log.close()  # the copy ends when the engine has too

    def _copy_log(self) -> None:
        with suppress(OSError):
            self._log_path.write_bytes(b"")
        with os.fdopen(self._log_reader, "rb") as lines:
            for line in lines:
                with (
                    suppress(OSError),
                    self._log_path.open("ab") as log,
                ):  # a full disk must not block the worker
                    log.write(line)
