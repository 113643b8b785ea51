"""The task `haloq.complete`: one input line becomes a batch of one, and its output line is the result."""

import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

from celery import Task, states
from celery.exceptions import Ignore, TimeLimitExceeded
from celery.worker import state as worker_state

from haloq.api.documents.file_parts import has_files
from haloq.api.sources.jsonl import JsonlSource
from haloq.api.store.batches import Batches, Line
from haloq.api.store.leases import live_workers
from haloq.api.store.oversize import give_up_on_oversize
from haloq.api.store.records import PackedRequest
from haloq.api.store.routes import Router
from haloq.api.store.wakeups import wake_workers
from haloq.api.wire.errors import HaloqError, NotFoundError, StoreError
from haloq.api.wire.results import Result
from haloq.api.wire.source import BadLine, Request
from haloq.worker.service.batch_task import BatchTask
from haloq.worker.service.celery_worker.intake import MOST_TASKS, Intake
from haloq.worker.service.dispatcher import Dispatcher

_RETRY_SECONDS = 0.5
_SET_ASIDE_SECONDS = 30.0
_OVERSIZE_SECONDS = 5.0  # between two looks at each waiting line
_KEEP_SECONDS = 86400  # as Celery keeps results. The batch usually goes as soon as its task has ended

Value = TypeVar("Value")


class Completions:
    """Any worker may answer the line. The task's own does if it can, through a `BatchTask`."""

    def __init__(self, dispatcher: Dispatcher, batches: Batches, intake: Intake) -> None:
        self._dispatcher, self._batches, self._intake = dispatcher, batches, intake
        self._reading = threading.Lock()  # each document that is read takes a process
        self._waiting: dict[str, tuple[BatchTask, float | None]] = {}  # by task id, with its time limit's end
        self._measure_at = 0.0

    def complete(self, task: Task, line: Any, priority: int) -> dict[str, Any]:
        self._intake.note_start(task.request.id)
        self._skip_if_ended(task)
        body = line.get("body") if isinstance(line, dict) else None
        with self._reading if isinstance(body, dict) and has_files(body) else nullcontext():
            (item,) = JsonlSource.from_requests([line])
        result = Result.of_bad_line(item) if isinstance(item, BadLine) else self._answer(task, item, priority)
        if not self._patiently(lambda: self._intake.still_holds(task.request.id)):
            # It runs elsewhere too, and its chain must go on only once. That copy may have ended already.
            if task.backend.get_task_meta(task.request.id, cache=False)["status"] in states.READY_STATES:
                self.forget(task.request.id)
            raise Ignore
        return result.output_fields()

    def forget(self, task_id: str) -> None:
        """The task has its last state. If its line still runs, that is cancelled."""
        if batch_id := self._patiently(lambda: self._batches.find(_key(task_id))):
            self._patiently(lambda: self._batches.delete(batch_id))
        self._intake.finish(task_id)

    def look_after_the_waiting(self) -> None:
        """Ends the wait of those whose batch has ended elsewhere, or that are revoked or overdue."""
        if waiting := self._waiting.copy():
            active = self._batches.are_active([batch_task.batch_id for batch_task, _ in waiting.values()])
            for (task_id, (batch_task, deadline)), is_active in zip(waiting.items(), active, strict=True):
                if not is_active:
                    batch_task.leave()
                elif task_id in worker_state.revoked or (deadline and time.monotonic() > deadline):
                    batch_task.cancel_batch()
        if time.monotonic() >= self._measure_at:
            self._measure_at = time.monotonic() + _OVERSIZE_SECONDS
            for batch in self._batches.existing([each.batch_id for each, _ in waiting.values()]):
                give_up_on_oversize(self._batches, batch)  # or one long line would hold up its chord

    def _skip_if_ended(self, task: Task) -> None:
        """Its message came twice, or it was revoked before this worker began."""
        request = task.request
        known = task.backend.get_task_meta(request.id, cache=False)
        if known["status"] in states.READY_STATES:
            if request.chord:  # its first worker may have died just before this step, which may be repeated
                task.backend.on_chord_part_return(request, known["status"], known["result"])
            self.forget(request.id)
            raise Ignore
        if not request.ignore_result:
            task.update_state(state=states.STARTED, meta={"hostname": request.hostname})

    def _answer(self, task: Task, request: Request, priority: int) -> Result:
        limit_seconds = min(filter(None, task.request.timelimit or ()), default=None)
        deadline = limit_seconds and time.monotonic() + limit_seconds
        while not self._dispatcher.is_stopping:
            self._skip_if_revoked(task)
            try:
                batch_id = self._queue(task.request.id, request, priority)
                if not self._serves(request.body.get("model")):
                    self._name_any_obstacle(task, batch_id)
                self._work_on(task.request.id, batch_id, deadline)
                self._skip_if_revoked(task)
                if result := next(self._batches.results(batch_id), None):
                    if result.failure and deadline and time.monotonic() > deadline:
                        raise TimeLimitExceeded(limit_seconds)
                    return result
            except (StoreError, NotFoundError):  # a Redis that was killed may have lost the batch
                time.sleep(_RETRY_SECONDS)
        self._intake.hand_back(task.request.id)
        raise Ignore

    def _skip_if_revoked(self, task: Task) -> None:
        if task.request.id in worker_state.revoked:
            self.forget(task.request.id)
            raise Ignore

    def _queue(self, task_id: str, request: Request, priority: int) -> str:
        """Its message is in Redis already, so it is not refused for want of room, as a submission may be."""
        batch_id = self._batches.create(
            _key(task_id),
            priority=priority,
            keep_seconds=_KEEP_SECONDS,
            source_name=_key(task_id),
            quiet=True,
        )
        packed = PackedRequest.of(request)
        route = Router().route(request, 0) | {"payloads": list(packed.payloads)}
        self._batches.append(batch_id, 0, [Line(packed.record, packed.payloads, route)])
        return batch_id

    def _serves(self, name: str | None) -> bool:
        return not name or any(name in model.names for model in self._dispatcher.settings.models)

    def _name_any_obstacle(self, task: Task, batch_id: str) -> None:
        batch = self._batches.status(batch_id)
        workers = live_workers(self._batches.connection)
        if workers and batch.is_blocked(workers):
            task.backend.mark_as_retry(task.request.id, HaloqError(batch.obstacles(workers)[0]))
            if len(self._intake) > MOST_TASKS // 2:  # it must not keep out the tasks that can run
                self._intake.hand_back(task.request.id, _SET_ASIDE_SECONDS)
                raise Ignore

    def _work_on(self, task_id: str, batch_id: str, deadline: float | None) -> None:
        # This comes before the start, or the dispatcher would send another task for the batch.
        batch_task = self._dispatcher.open_batch_task(batch_id, stays=True)
        self._waiting[task_id] = (batch_task, deadline)
        self._patiently(lambda: self._batches.start(batch_id, seal=True))
        wake_workers(self._batches.connection, batch_id)
        batch_task.run()
        self._waiting.pop(task_id, None)

    def _patiently(self, call: Callable[[], Value]) -> Value:
        while True:
            try:
                return call()
            except StoreError:
                time.sleep(_RETRY_SECONDS)


def _key(task_id: str) -> str:
    return f"Celery task {task_id}"
