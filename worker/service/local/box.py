"""The worker, scheduler and Redis that `haloq serve` runs beside itself on a single box."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from haloq.api.store.connection import Connection
from haloq.api.store.leases import live_workers
from haloq.api.wire.errors import HaloqError
from haloq.worker.files.folders import box_address_file
from haloq.worker.files.locks import lock_now
from haloq.worker.service.children import describe_exit, start_child
from haloq.worker.service.local.redis_server import running_redis

_STOP_SECONDS = 15.0
_LEAST_LIFE_SECONDS = 5.0  # between two starts
_log = logging.getLogger(__name__)


class BoxRedis:
    def __init__(self, url: str, process: "subprocess.Popen[bytes]") -> None:
        self.url, self._process = url, process

    def tend(self) -> None:
        if (status := self._process.poll()) is not None:
            raise HaloqError(f"the embedded Redis ended with {describe_exit(status)}: start again to go on")


@contextmanager
def box_redis(maxmemory_bytes: int) -> Iterator[BoxRedis]:
    """Its data stays from one start to the next. While it runs, other commands find it by a file."""
    address = box_address_file()
    try:
        address.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = lock_now(address.parent)
    except BlockingIOError:
        raise HaloqError(
            f"another `haloq serve` is using {address.parent}: stop it, or set HALOQ_HOME"
        ) from None
    except OSError as error:
        raise HaloqError(f"cannot use {address.parent}: {error.strerror}") from None
    try:
        with running_redis(address.parent / "redis", maxmemory_bytes) as (url, process):
            with suppress(OSError):  # the log has it too
                address.write_text(url)
            _log.info("the embedded Redis is at %s", url)
            yield BoxRedis(url, process)
    finally:
        with suppress(OSError):
            address.unlink()
        os.close(lock)


class BoxCommand:
    """A `haloq worker` or `haloq scheduler`. Use it from the main thread. It logs where the server does."""

    def __init__(self, name: str, redis_url: str, arguments: Sequence[str] = ()) -> None:
        self._name, self._redis_url, self._arguments = name, redis_url, arguments
        self._start()

    def wait_until_known(self) -> None:
        """Of a worker. From then on a live call waits for the model, and is not refused."""
        connection, own = Connection(self._redis_url), f"-{self._process.pid}-"
        while not any(own in worker.id for worker in live_workers(connection)):
            self._raise_if_ended()
            time.sleep(0.05)

    def tend(self) -> None:
        """Starts it again if it was killed. Raises `HaloqError` if it cannot work."""
        status = self._process.poll()
        if status is not None and status <= 0 and time.monotonic() - self._started_at > _LEAST_LIFE_SECONDS:
            _log.warning("the %s ended with %s: starting it again", self._name, describe_exit(status))
            self._start()
        elif status is not None and status > 0:
            self._raise_if_ended()

    def close(self) -> None:
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        self._process.kill()
        self._process.wait()

    def _start(self) -> None:
        program = [sys.executable, "-P", "-c", "from haloq.worker.cli.main import main; main()"]
        environment = os.environ | {"HALOQ_REDIS": self._redis_url}  # it may hold a password
        self._process = start_child(
            [*program, self._name, *self._arguments], stdin=subprocess.DEVNULL, env=environment
        )
        self._started_at = time.monotonic()

    def _raise_if_ended(self) -> None:
        if (status := self._process.poll()) is not None:
            raise HaloqError(f"the {self._name} ended with {describe_exit(status)}, for the reason above")
