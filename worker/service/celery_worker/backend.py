"""Celery's result store, made to wait out a Redis that is down, full or read-only."""

from typing import Any

from celery.backends.redis import RedisBackend
from redis import ResponseError
from redis.backoff import ConstantBackoff
from redis.retry import Retry

_RETRY_SECONDS = 0.5
_FOR_EVER = -1


class PatientBackend(RedisBackend):  # type: ignore[misc]
    connection_errors: tuple[type[Exception], ...]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.connparams["retry"] = Retry(ConstantBackoff(_RETRY_SECONDS), _FOR_EVER)
        self.connection_errors = (*self.connection_errors, ResponseError)
        self.retry_policy = {"max_retries": None, "interval_start": _RETRY_SECONDS, "interval_step": 0}

    def on_chord_part_return(self, *arguments: Any) -> Any:
        return self.ensure(super().on_chord_part_return, arguments)
