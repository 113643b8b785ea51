"""Tells workers to look at Redis now. A wake-up may be lost or doubled: workers also look by themselves."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from haloq.api.store.connection import Connection
from haloq.api.wire.errors import HaloqError, StoreError

_CHANNEL = "haloq:wake"  # as in scripts/common.lua
_LISTEN_SECONDS = 10.0


def wake_workers(connection: Connection, batch_id: str = "") -> None:
    """Without the id of a batch that has new work, they also look at their leases and at pauses."""
    with suppress(StoreError), connection.commands() as redis:
        redis.publish(_CHANNEL, batch_id)


def listen_for_wakeups(redis_url: str, on_wake: Callable[[bool], None]) -> None:
    """`on_wake` is called from a thread of its own, and hears whether it is only about new work."""
    threading.Thread(target=_listen, args=[Connection(redis_url), on_wake], daemon=True).start()


def _listen(connection: Connection, on_wake: Callable[[bool], None]) -> None:
    while True:
        with suppress(HaloqError), connection.commands() as redis, redis.pubsub() as listener:
            listener.subscribe(_CHANNEL)
            while True:
                # The confirmation counts too, since work may have come just before it.
                if (message := listener.get_message(timeout=_LISTEN_SECONDS)) is None:
                    listener.ping()
                elif message["type"] != "pong":
                    on_wake(message["type"] == "message" and bool(message["data"]))
        time.sleep(1)
