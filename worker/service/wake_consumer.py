"""The Celery worker. Its one task makes the dispatcher look for work."""

import logging
import threading
import time
from collections.abc import Callable

from haloq.api.store.wakeups import WAKE_TASK, celery_app

_log = logging.getLogger(__name__)


def consume_wakeups(redis_url: str, worker_id: str, on_wake: Callable[[], None]) -> None:
    """Runs beside the dispatcher, so that no fault of the broker can end a lease or delay a stop."""
    threading.Thread(target=_consume, args=[redis_url, worker_id, on_wake], daemon=True).start()


def _consume(redis_url: str, worker_id: str, on_wake: Callable[[], None]) -> None:
    app = celery_app(redis_url)
    app.set_current()
    app.set_default()  # the pool's thread has no current application, and looks for its task in this one

    def wake(batch_id: str) -> None:
        on_wake()

    app.task(wake, name=WAKE_TASK, shared=False)
    while True:
        try:
            app.WorkController(
                hostname=f"haloq@{worker_id}",
                pool="threads",
                concurrency=1,
                without_gossip=True,
                without_heartbeat=True,
                without_mingle=True,
            ).start()
        except (Exception, SystemExit) as error:
            _log.debug("the Celery worker ended with %s", type(error).__name__)
        time.sleep(5)
