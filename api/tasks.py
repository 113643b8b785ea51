"""A task for the user's own Celery application, which importing this module registers, and `app`.

That is haloq's application at HALOQ_REDIS, for Celery's commands: `celery -A haloq.api.tasks inspect active`.
"""

import os
from contextlib import closing
from dataclasses import asdict
from typing import Any

from celery import Task, shared_task

from haloq.api.client import Client
from haloq.api.store.batches import Batches
from haloq.api.store.broker import celery_app
from haloq.api.store.connection import Connection
from haloq.api.store.oversize import give_up_on_oversize
from haloq.api.wire.errors import HaloqError, StoreError


@shared_task(  # type: ignore[untyped-decorator]
    name="haloq.run_batch", bind=True, acks_late=True, reject_on_worker_lost=True, max_retries=None
)
def run_batch(
    task: Task, requests: str | list[dict[str, Any]], *, priority: int = 0, poll_seconds: float = 15.0
) -> dict[str, Any]:
    """Submits a JSONL file or a list of its lines, once for this task's id. Returns the finished batch.

    It waits by being retried, so it holds no thread and keeps its place in a chain or chord. The Redis URL
    is the application's `haloq_redis` setting or HALOQ_REDIS, so that no message carries its password.
    """
    redis_url = task.app.conf.get("haloq_redis") or os.environ.get("HALOQ_REDIS")
    if not redis_url:
        raise HaloqError("set `haloq_redis` in the Celery application, or HALOQ_REDIS, to haloq's Redis URL")
    if task.request.id is None:
        raise HaloqError("run_batch must be sent as a task: use haloq.api.Client to wait in place")
    key = f"celery task {task.request.id}"
    try:
        with Client(redis_url) as client:
            batch = client.find(key)
            if batch is None or not (batch.sealed or batch.finished):
                batch = client.submit(requests, key=key, priority=priority)
            reasons = batch.notes(client.workers())
        with closing(Connection(redis_url)) as connection:
            give_up_on_oversize(Batches(connection), batch)
    except StoreError as error:
        raise task.retry(exc=error, countdown=poll_seconds) from None
    if not batch.finished:
        raise task.retry(exc=HaloqError(". ".join(reasons)) if reasons else None, countdown=poll_seconds)
    return {"id": batch.id, "status": batch.status, "total": batch.total, **asdict(batch.counts)}


def __getattr__(name: str) -> Any:
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not (redis_url := os.environ.get("HALOQ_REDIS")):
        raise SystemExit("set HALOQ_REDIS to haloq's Redis URL")
    return celery_app(redis_url)
