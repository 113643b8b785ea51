"""Puts together the Celery worker, with the engine as one of its bootsteps, and runs it."""

import signal
import threading
import time
from typing import Any

from celery import Celery, bootsteps
from celery.worker import state as worker_state
from kombu.entity import Exchange, Queue

from haloq.api.store.batches import Batches
from haloq.api.store.broker import COMPLETE_QUEUE, WAKE_QUEUE, WORK_TASK, celery_app
from haloq.api.store.connection import Connection
from haloq.api.store.deliveries import OWN_QUEUE_SECONDS, Deliveries, own_queue
from haloq.api.wire.errors import StoreError
from haloq.worker.service.celery_worker.backend import PatientBackend
from haloq.worker.service.celery_worker.completion import Completions
from haloq.worker.service.celery_worker.consumer import QueuesToPop, SteadyConsumer
from haloq.worker.service.celery_worker.intake import MOST_TASKS, Intake
from haloq.worker.service.celery_worker.pool import TaskThreads
from haloq.worker.service.celery_worker.tasks import Tasks
from haloq.worker.service.dispatcher import HEARTBEAT_SECONDS, REDIS_TIMEOUT_SECONDS, Dispatcher
from haloq.worker.service.logs import worker_failure

_STOP_SECONDS = 9.5
_FAREWELL_SECONDS = 1.5  # for Celery's last events, once the work is safe


def run_worker(dispatcher: Dispatcher) -> None:
    """Until SIGTERM, SIGINT or Celery's `shutdown`. Raises `HaloqError` if the model cannot be loaded."""
    app = _application(dispatcher)
    worker = app.WorkController(
        hostname=f"haloq@{dispatcher.id}",
        pool_cls=TaskThreads,
        consumer_cls=SteadyConsumer,
        concurrency=MOST_TASKS,
        queues=[own_queue(dispatcher.id), COMPLETE_QUEUE, WAKE_QUEUE],
        without_gossip=True,
        without_mingle=True,
        dispatcher=dispatcher,
    )
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: worker.engine.request_stop())
    # Not in this thread, so that a broker that does not answer cannot delay a stop.
    celery_thread = threading.Thread(target=worker.start, daemon=True)
    celery_thread.start()
    while not worker.engine.ended.wait(HEARTBEAT_SECONDS):
        pass  # a signal that another thread caught is handled only once this one wakes
    last_moment = min(time.monotonic() + _FAREWELL_SECONDS, worker.engine.request_stop() + _STOP_SECONDS)
    for thread in (worker.intake_thread, celery_thread):
        thread.join(max(last_moment - time.monotonic(), 0))
    if worker.engine.error:
        raise worker.engine.error


class IntakeStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """Registers the tasks, and lets in those that users send."""

    requires = ("celery.worker.components:Pool",)

    def __init__(self, worker: Any, dispatcher: Dispatcher, **options: Any) -> None:
        super().__init__(worker, **options)
        self._dispatcher, settings = dispatcher, dispatcher.settings
        connection = Connection(settings.redis_url, REDIS_TIMEOUT_SECONDS, retries=0)

        def is_open() -> bool:
            queues = (COMPLETE_QUEUE, own_queue(dispatcher.id))
            is_resting = dispatcher.is_stopping or dispatcher.residency.pause
            return not is_resting and all(map(worker.consumer.consumes, queues))

        worker.intake = Intake(Deliveries(connection, dispatcher.id, settings.lease_seconds), is_open)
        worker.intake_thread = threading.Thread(target=worker.intake.run, daemon=True)
        completions = Completions(dispatcher, Batches(connection), worker.intake)
        self._tasks = Tasks(worker.app, dispatcher, completions, worker.intake)

    def start(self, worker: Any) -> None:
        worker.intake_thread.start()
        threading.Thread(target=self._look_after_tasks, args=[worker], daemon=True).start()

    def stop(self, worker: Any) -> None:
        worker.intake.close()

    def _look_after_tasks(self, worker: Any) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            self._tasks.look_after(worker.pool)


class EngineStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """Runs the dispatcher, which has the engine. Both go on while Celery's consumer reconnects."""

    requires = (IntakeStep,)

    def __init__(self, worker: Any, dispatcher: Dispatcher, **options: Any) -> None:
        super().__init__(worker, **options)
        worker.engine = self
        self.ended = threading.Event()
        self.error: BaseException | None = None
        self._worker, self._dispatcher = worker, dispatcher
        self._queue = own_queue(dispatcher.id)
        self._asked_to_stop_at: float | None = None

    def start(self, worker: Any) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def stop(self, worker: Any) -> None:
        self.request_stop()
        self.ended.wait()

    terminate = stop

    def request_stop(self) -> float:
        """Returns when it was first asked."""
        self._asked_to_stop_at = self._asked_to_stop_at or time.monotonic()
        self._dispatcher.request_stop()
        worker_state.should_stop = 0  # the exit status
        return self._asked_to_stop_at

    def info(self, worker: Any) -> dict[str, Any]:
        """For `celery inspect stats`."""
        return {"haloq": vars(self._dispatcher.metrics.vitals.worker)}

    def _run(self) -> None:
        try:
            self._dispatcher.run(self._send_work)
        except Exception as error:
            self.error = worker_failure(error)
        finally:
            self._worker.intake.close()
            self.ended.set()

    def _send_work(self, batch_id: str) -> None:
        if not self._worker.consumer.consumes(self._queue):
            return
        try:
            self._worker.app.send_task(
                WORK_TASK, [batch_id], queue=self._queue, ignore_result=True, retry=False
            )
        except Exception as error:  # the text of Celery's errors may hold the URL
            raise StoreError(f"cannot send a task through Redis: {type(error).__name__}") from None


def _application(dispatcher: Dispatcher) -> Celery:
    app, name = celery_app(dispatcher.settings.redis_url), own_queue(dispatcher.id)
    own = Queue(name, Exchange(name), name, expires=OWN_QUEUE_SECONDS)
    app.conf.broker_transport_options |= {
        "ack_emulation": False,  # leases bring back what is lost
        "queue_order_strategy": _name_of(QueuesToPop),
        "socket_timeout": REDIS_TIMEOUT_SECONDS,
        "socket_connect_timeout": REDIS_TIMEOUT_SECONDS,
        "max_retries": 0,  # or a send would hold up the dispatcher while Redis is down
    }
    patiently = {"max_retries": None, "interval_start": 0.2, "interval_step": 0.2, "interval_max": 2}
    app.backend_cls = f"{_name_of(PatientBackend)}+{app.backend_cls.removeprefix('redis+')}"
    app.conf.update(
        task_queues=[own],
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        task_publish_retry_policy=patiently,  # of the next task in a chain
        redis_socket_connect_timeout=REDIS_TIMEOUT_SECONDS,
        result_backend_thread_safe=True,
        worker_prefetch_multiplier=0,
        worker_enable_prefetch_count_reduction=False,
        worker_send_task_events=True,
    )
    app.steps["worker"].update([IntakeStep, EngineStep])
    app.set_default()  # a task's thread has no current application, and looks for its task in this one
    return app


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__name__}"
