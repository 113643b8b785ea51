"""Sets up what a run needs, which is a journal, a Redis and a worker, and takes them down again."""

import shutil
import sqlite3
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from haloq.api.wire.errors import HaloqError, StoreError
from haloq.api.wire.results import Result
from haloq.api.wire.source import Source
from haloq.worker.service.local.journal import Journal
from haloq.worker.service.local.local_worker import LocalWorker
from haloq.worker.service.local.redis_server import embedded_redis
from haloq.worker.service.settings import PROCESS_BYTES, WorkerSettings
from haloq.worker.settings import EngineSettings

if TYPE_CHECKING:
    from haloq.worker.service.local.attempt import RunState

_MEND_DISK = "See that HALOQ_HOME is there, writable and not full. Then run this again, and it resumes"
_LEAST_REDIS_BYTES, _MOST_REDIS_BYTES = 16 * 2**20, 256 * 2**20


def run_batch(
    source: Source,
    engine: EngineSettings,
    model_name: str,
    folder: Path,
    worker: LocalWorker,
    write: Callable[[Result], None],
    show: Callable[["RunState"], None],
    sample_folder: Path | None = None,
) -> "RunState":
    """`write` gets each line's result in input order, as soon as all before it are known.

    The answers of a run in `sample_folder` are reused too.
    """
    size = source.measure()
    if not size.requests:
        raise HaloqError("the input holds no requests")
    redis_bytes = min(_LEAST_REDIS_BYTES + 2 * size.size_bytes, _MOST_REDIS_BYTES)
    window_bytes = redis_bytes // 4
    engine = replace(engine, other_processes_bytes=2 * (PROCESS_BYTES + redis_bytes + window_bytes))
    try:
        with ExitStack() as stack:
            journal = stack.enter_context(closing(Journal(folder)))
            if sample_folder:
                journal.adopt_answers(sample_folder)
            resumes = journal.unfinished_attempt() is not None
            url = stack.enter_context(embedded_redis(folder / "redis", redis_bytes, keep_data=resumes))
            settings = WorkerSettings(url, engine, (model_name,), alone=True, held_bytes=window_bytes)
            stack.callback(worker.close)  # while Redis is there to take its last results
            worker.assign(settings, folder / "worker.log")
            if not (resumes or journal.has_answers()):
                worker.keep_running()
            from haloq.worker.service.local.attempt import Attempt, RunState  # slow, so while the model loads

            state = RunState(size.requests)
            Attempt(settings, journal, worker, state, write, show).complete(source)
    except sqlite3.Error as error:
        is_damaged = getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))
        remedy = "If it is damaged, add --fresh" if is_damaged else _MEND_DISK
        raise HaloqError(f"cannot use the journal in {folder}: {error}. {remedy}") from None
    except StoreError as error:
        raise HaloqError(f"{error}. {_MEND_DISK}") from None
    shutil.rmtree(folder / "redis", ignore_errors=True)
    return state
