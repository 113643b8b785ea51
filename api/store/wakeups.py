"""Celery messages that tell workers to look for work. They may be lost or doubled: leases carry the work."""

import logging
import ssl
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from redis.connection import parse_url

from haloq.api.store.connection import Connection
from haloq.api.store.leases import live_workers

if TYPE_CHECKING:
    from celery import Celery

WAKE_TASK = "haloq.wake"
_log = logging.getLogger(__name__)


def wake_workers(connection: Connection, batch_id: str) -> None:
    """One message for each worker that waits. The others look by themselves when they have room."""
    sleepers = sum(worker.state in ("idle", "unloaded") for worker in live_workers(connection))
    if not sleepers:
        return
    try:
        with celery_app(connection.url) as app:
            for _ in range(sleepers):
                app.send_task(WAKE_TASK, args=[batch_id], ignore_result=True, retry=False)
    except Exception as error:  # the batch is stored, and workers poll
        _log.debug("a wake-up was not sent: %s", type(error).__name__)


def celery_app(redis_url: str) -> "Celery":
    from celery import Celery

    app = Celery("haloq", set_as_current=False, fixups=[])
    broker_url, tls = _broker(redis_url)
    app.conf.update(
        # Unlike `broker_url`, these do not yield to the CELERY_BROKER_URL of the user's own application.
        broker_read_url=broker_url,
        broker_write_url=broker_url,
        broker_use_ssl=tls,
        broker_transport_options={"global_keyprefix": "haloq:celery:", "socket_timeout": 10},
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        accept_content=["json"],
        task_default_queue="wake",
        task_ignore_result=True,
        task_acks_late=False,
        worker_disable_prefetch=True,
    )
    return app


def _broker(redis_url: str) -> tuple[str, dict[str, Any] | None]:
    """Celery spells Redis URLs in its own way, and checks no certificate unless it is told to."""
    parts: dict[str, Any] = dict(parse_url(redis_url))
    login = ":".join(quote(parts.get(name, ""), safe="") for name in ("username", "password"))
    login = "" if login == ":" else f"{login}@"
    database = parts.get("db", 0)
    if "path" in parts:
        return f"redis+socket://{login}{quote(parts['path'])}?virtual_host={database}", None
    host = parts.get("host", "localhost")
    url = f"redis://{login}{f'[{host}]' if ':' in host else host}:{parts.get('port', 6379)}/{database}"
    if not redis_url.lower().startswith("rediss:"):
        return url, None
    return url, {"ssl_cert_reqs": ssl.CERT_REQUIRED} | {
        k: v for k, v in parts.items() if k.startswith("ssl_")
    }
