"""The tasks of a worker, and what Celery's signals mean for them."""

import threading
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from celery import Celery, Task, signals, states
from celery.exceptions import Ignore
from celery.worker import state as worker_state

from haloq.api.store.broker import COMPLETE_TASK, WAKE_TASK, WORK_TASK
from haloq.api.wire.errors import HaloqError, StoreError
from haloq.api.wire.status import Counts
from haloq.worker.service.batch_task import BatchTask
from haloq.worker.service.celery_worker.completion import Completions
from haloq.worker.service.celery_worker.intake import Intake
from haloq.worker.service.dispatcher import Dispatcher


class Tasks:
    def __init__(self, app: Celery, dispatcher: Dispatcher, completions: Completions, intake: Intake) -> None:
        self._dispatcher, self._completions, self._intake = dispatcher, completions, intake
        self._batch_tasks: dict[str, BatchTask] = {}  # of `haloq.work`, by task id
        self._running: set[str] = set()
        self._one_ended = threading.Condition()

        def work(task: Task, batch_id: str) -> dict[str, Any]:
            return self._work(task, batch_id)

        def complete(task: Task, *arguments: Any, line: Any = None, priority: int = 0) -> dict[str, Any]:
            if line is None and not arguments:
                raise HaloqError(f"{COMPLETE_TASK} takes one batch input line as its argument")
            # A chain puts its last result first.
            return completions.complete(task, arguments[-1] if line is None else line, priority)

        def wake(batch_id: str) -> None:
            dispatcher.wake()

        app.task(work, name=WORK_TASK, bind=True, ignore_result=True, shared=False)
        app.task(complete, name=COMPLETE_TASK, bind=True, shared=False)
        app.task(wake, name=WAKE_TASK, ignore_result=True, shared=False)
        signals.task_received.connect(self._on_received)
        signals.task_prerun.connect(self._on_begun)
        signals.task_postrun.connect(self._on_returned)
        signals.task_revoked.connect(self._on_revoked)

    def look_after(self, pool: Any) -> None:
        """A task that waits for the engine has begun in Celery's eyes, so even a plain revoke ends it."""
        for request in list(worker_state.requests.values()):
            if request.time_start and request.id in worker_state.revoked:
                request.terminate(pool)
        with suppress(StoreError):
            self._completions.look_after_the_waiting()

    def _work(self, task: Task, batch_id: str) -> dict[str, Any]:
        self._batch_tasks[task.request.id] = batch_task = self._dispatcher.open_batch_task(str(batch_id))
        batch_task.run()
        self._batch_tasks.pop(task.request.id, None)
        if task.request.id in worker_state.revoked:
            raise Ignore
        return {"batch_id": batch_id, **asdict(Counts.of_tally(batch_task.tally))}

    def _on_received(self, request: Any, **_: Any) -> None:
        self._intake.note_arrival(request.id, deferred=request.eta is not None)
        if request.name != COMPLETE_TASK:
            self._intake.finish(request.id)

    def _on_begun(self, task: Task, task_id: str, **_: Any) -> None:
        """A second copy waits for the first, and then finds its result. Else both would go on in a chain."""
        if task.name == COMPLETE_TASK:
            with self._one_ended:
                self._one_ended.wait_for(lambda: task_id not in self._running)
                self._running.add(task_id)

    def _on_returned(self, task: Task, task_id: str, state: str | None, **_: Any) -> None:
        try:
            if task.name == COMPLETE_TASK and state != states.IGNORED:
                self._completions.forget(task_id)
        finally:
            with self._one_ended:
                self._running.discard(task_id)
                self._one_ended.notify_all()

    def _on_revoked(self, sender: Task, request: Any, **_: Any) -> None:
        worker_state.revoked.add(request.id)  # one that was revoked by its stamp is not there yet
        if batch_task := self._batch_tasks.get(request.id):
            batch_task.cancel_batch()
        elif sender.name == COMPLETE_TASK:
            threading.Thread(target=self._completions.forget, args=[request.id], daemon=True).start()
