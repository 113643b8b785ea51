"""The Celery application, whose broker and result store are haloq's Redis."""

import ssl
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from redis.connection import parse_url

from haloq.api.store.connection import Connection

if TYPE_CHECKING:
    from celery import Celery

KEY_PREFIX = "haloq:celery:"
COMPLETE_TASK, COMPLETE_QUEUE = "haloq.complete", "complete"
WORK_TASK = "haloq.work"  # a worker sends it to its own queue
WAKE_TASK, WAKE_QUEUE = "haloq.wake", "wake"  # submitters of release 0.1.0 send it


def celery_app(redis_url: str) -> "Celery":
    """A new application, through which to send `haloq.complete` and to see and steer the workers."""
    from celery import Celery

    Connection(redis_url).close()  # it refuses a bad URL without showing the password
    url, tls = _spelled_for_celery(redis_url)
    backend_url = url.replace("redis:", "rediss:", 1) if tls else url
    app = Celery("haloq", broker=url, backend=backend_url, set_as_current=False, fixups=[])
    # These three, unlike the usual settings, do not yield to the variables of the user's own application.
    app.backend_cls = backend_url
    app.conf.update(
        broker_read_url=url,
        broker_write_url=url,
        broker_use_ssl=tls,
        broker_transport_options={"global_keyprefix": KEY_PREFIX, "socket_timeout": 30},
        broker_connection_retry_on_startup=True,
        redis_backend_use_ssl=tls,
        result_backend_transport_options={"global_keyprefix": KEY_PREFIX},
        accept_content=["json"],
        result_accept_content=["json"],
        task_routes={COMPLETE_TASK: {"queue": COMPLETE_QUEUE}, WAKE_TASK: {"queue": WAKE_QUEUE}},
    )
    return app


def _spelled_for_celery(redis_url: str) -> tuple[str, dict[str, Any] | None]:
    """Celery has its own form of Redis URLs, and checks no certificate unless it is told to."""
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
