"""Celery's consumer, made to outlast any fault of the broker and to answer the messages that it refuses."""

from typing import Any

from celery.worker.consumer import Consumer
from kombu.utils.scheduling import round_robin_cycle

from haloq.api.store.broker import COMPLETE_QUEUE
from haloq.api.wire.errors import HaloqError


class QueuesToPop(round_robin_cycle):
    """The intake takes from the shared queue. Celery subscribes only so that its tools steer that."""

    def consume(self, n: int) -> list[str]:
        names = super().consume(n)  # type: ignore[no-untyped-call]
        return [name for name in names if name != COMPLETE_QUEUE]


class SteadyConsumer(Consumer):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # Celery would end on an error that it does not expect, and the engine with it.
        self.channel_errors = (Exception,)

    def consumes(self, queue: str) -> bool:
        return bool(self.connection and self.task_consumer and self.task_consumer.consuming_from(queue))

    def on_close(self) -> None:
        super().on_close()
        self.controller.intake.note_reconnection()

    def on_invalid_task(self, body: Any, message: Any, exc: Exception) -> None:
        super().on_invalid_task(body, message, exc)
        self._refuse(message, exc)

    def on_decode_error(self, message: Any, exc: Exception) -> None:
        super().on_decode_error(message, exc)
        self._refuse(message, exc)

    def on_unknown_task(self, body: Any, message: Any, exc: Exception) -> None:
        super().on_unknown_task(body, message, exc)
        self.controller.intake.finish(message.headers.get("id"))

    def _refuse(self, message: Any, error: Exception) -> None:
        if task_id := message.headers.get("id"):
            self.app.backend.mark_as_failure(task_id, HaloqError(f"haloq takes JSON messages only: {error}"))
            self.controller.intake.finish(task_id)
