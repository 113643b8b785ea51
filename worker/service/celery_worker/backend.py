"""Celery's result store, made to wait out a Redis that is down, full or read-only, and to keep results."""

from typing import Any

from celery.backends.redis import RedisBackend
from redis import ResponseError
from redis.backoff import ConstantBackoff
from redis.retry import Retry

_RETRY_SECONDS = 0.5
_FOR_EVER = -1
_SET_UNLESS_ENDED = """
local state = redis.call('GETRANGE', KEYS[1], 0, 31):match('^{"status": "(%u+)"')
if state ~= 'SUCCESS' and state ~= 'FAILURE' and state ~= 'REVOKED' then
  redis.call('SETEX', KEYS[1], ARGV[2], ARGV[1])
  redis.call('PUBLISH', KEYS[1], ARGV[1])
end
"""


class PatientBackend(RedisBackend):  # type: ignore[misc]
    connection_errors: tuple[type[Exception], ...]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.connparams["retry"] = Retry(ConstantBackoff(_RETRY_SECONDS), _FOR_EVER)
        self.connection_errors = (*self.connection_errors, ResponseError)
        self.retry_policy = {"max_retries": None, "interval_start": _RETRY_SECONDS, "interval_step": 0}

    def on_chord_part_return(self, *arguments: Any) -> Any:
        return self.ensure(super().on_chord_part_return, arguments)

    def _set(self, key: bytes, value: str, expires: int | None = None) -> None:
        """Celery looks and then writes, so a worker that slept in between would replace a result."""
        self.client.eval(_SET_UNLESS_ENDED, 1, key, value, expires or self.expires)
