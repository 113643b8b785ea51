"""One Redis: its scripts, its room, and what can go wrong with it."""

import json
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib import resources
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from haloq.api.wire.errors import HaloqError, NewerFormatError, StoreError, StoreFullError

FORMAT_VERSION = 1
# The rest of the memory is for the results of what was accepted.
SUBMISSION_SHARE = 0.6
_REFUSALS = {
    "used memory > 'maxmemory'": "is full: raise its maxmemory, or `haloq delete` old batches",
    "MISCONF": "refuses writes, since it cannot save to its disk: make room there, or mend the disk",
    "read only replica": "refuses writes, since it is a read-only replica: use its primary, or promote it",
    "NOREPLICAS": "refuses writes, since it has too few replicas: start them, or lower min-replicas-to-write",
}
_SEND_BYTES, _TUNNEL_BYTES, _SLOWEST_BYTES_PER_SECOND = 2**16, 2**23, 2**15
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1", socket.gethostname())


class Connection:
    """Safe to share between threads. Each script may be repeated when its reply was lost."""

    def __init__(self, url: str, timeout_seconds: float = 10.0, retries: int = 3) -> None:
        """The timeout is for a link on which nothing moves, and not for a whole call."""
        self.url = url
        try:
            parts = urlsplit(url)
            if parts.scheme != "unix" and "@" in parts.path + parts.query + parts.fragment:
                raise ValueError  # part of the password would be taken for the host, and shown
            self._redis = redis.Redis.from_url(
                url,
                protocol=2,
                max_connections=2**16,  # each live call waits on one
                socket_timeout=timeout_seconds,
                socket_connect_timeout=min(timeout_seconds, 5.0),
                retry=Retry(ConstantBackoff(0.3), retries),
            )
            pool = self._redis.connection_pool
            pool.connection_class = _sending_in_pieces(pool.connection_class)
            pool.make_connection()  # finds unknown options, and does not connect
        except (ValueError, TypeError, redis.RedisError):
            # The error's own text may quote the password.
            raise HaloqError(
                "the Redis URL must read like redis://:PASSWORD@HOST:6379/0, rediss://... for TLS, or "
                "unix:///PATH. Percent-encode any / ? # @ in the password"
            ) from None
        options = self._redis.connection_pool.connection_kwargs
        # Safe to show, as the URL is not.
        self.address = options.get("path") or f"{options.get('host')}:{options.get('port', 6379)}"
        self._is_local = "path" in options or options.get("host") in _THIS_MACHINE
        self._format_checked = False

    def close(self) -> None:
        self._redis.close()

    @contextmanager
    def commands(self) -> Iterator[Any]:
        """The Redis client, with its errors worded for the user."""
        try:
            if not self._format_checked:
                self._check_format()
            yield self._redis
        except redis.AuthenticationError:
            raise StoreError(
                f"Redis at {self.address} refuses the password in the URL, or needs one"
            ) from None
        except redis.RedisError as error:
            is_full = isinstance(error, redis.OutOfMemoryError) or "OOM command" in str(error)
            raise (StoreFullError if is_full else StoreError)(self.describe(str(error))) from None

    def describe(self, error: str) -> str:
        """Words one of Redis's errors for the user."""
        for mark, meaning in _REFUSALS.items():
            if mark in error:
                return f"Redis at {self.address} {meaning}"
        return f"cannot use Redis at {self.address}: {error.rstrip('.')}"

    def run(self, script: str, values: Sequence[bytes] = (), /, **arguments: Any) -> Any:
        """Runs scripts/SCRIPT.lua. An argument that is `None` is left out."""
        present = json.dumps({name: value for name, value in arguments.items() if value is not None})
        with self.commands() as client:
            return client.register_script(_script_text(script))(args=[present, *values])

    def memory_bytes(self) -> tuple[int, int]:
        """What Redis uses, and its limit. Without `maxmemory`, it may have half of its machine."""
        with self.commands() as client:
            memory = client.info("memory")
        limit_bytes = memory.get("maxmemory") or memory.get("total_system_memory", 0) // 2
        return memory["used_memory"] - memory.get("mem_not_counted_for_evict", 0), limit_bytes

    def is_fuller_than(self, share: float) -> bool:
        used_bytes, limit_bytes = self.memory_bytes()
        return 0 < share * limit_bytes < used_bytes

    def require_room(self, size_bytes: int) -> None:
        """Refuses well before Redis is full."""
        used_bytes, limit_bytes = self.memory_bytes()
        if limit_bytes and used_bytes + size_bytes > SUBMISSION_SHARE * limit_bytes:
            raise StoreFullError(
                f"Redis at {self.address} has no room: submissions may fill {SUBMISSION_SHARE:.0%} of its "
                f"{limit_bytes / 2**20:,.0f} MiB. Use `haloq submit --wait`, which feeds a batch as it runs, "
                "`haloq delete` old batches, or raise maxmemory"
            )

    def local_growth_bytes(self) -> int:
        """What Redis may yet take of this machine: up to `maxmemory`, and as much again when it forks."""
        with self.commands() as client:
            memory = client.info("memory")
        return max(0, int(2 * memory.get("maxmemory", 0) - memory["used_memory"])) if self._is_local else 0

    def refusal(self) -> str | None:
        """Why Redis takes no writes, if it does not."""
        with self.commands() as client:
            try:
                client.set("haloq:probe", "", xx=True)  # a write that changes nothing
            except redis.ResponseError as error:
                return self.describe(str(error))
        return None

    def warnings(self) -> list[str]:
        """Settings under which Redis can lose work, and why it refuses writes if it does."""
        with self.commands() as client:
            state = client.info()
        found = [refusal] if (refusal := self.refusal()) else []
        if (policy := state.get("maxmemory_policy", "noeviction")) != "noeviction":
            found.append(f"Redis can evict keys ({policy}): set `maxmemory-policy noeviction`")
        if not state.get("aof_enabled"):
            found.append("Redis has no persistence for recent work if it stops: set `appendonly yes`")
        return found

    def _check_format(self) -> None:
        stored: Any = self._redis.get("haloq:format")
        if stored is None:
            self._redis.set("haloq:format", FORMAT_VERSION, nx=True)
        elif stored != str(FORMAT_VERSION).encode():
            subject, found = f"the data of Redis at {self.address}", stored.decode(errors="replace")
            raise NewerFormatError(subject, found, FORMAT_VERSION, "upgrade haloq, or use another database")
        self._format_checked = True


@cache
def _sending_in_pieces(base: Any) -> Any:
    """A socket's timeout spans a whole send, so a large request could never cross a slow link."""

    class InPieces(base):  # type: ignore[misc]
        def _connect(self) -> socket.socket:
            link: socket.socket = super()._connect()
            # Else the system would queue megabytes, and the wait for the reply would have to cover them.
            with suppress(AttributeError, OSError):
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _SEND_BYTES)
            return link

        def send_packed_command(self, command: Sequence[bytes], check_health: bool = True) -> None:
            views = [memoryview(part) for part in command]
            pieces = [
                view[at : at + _SEND_BYTES] for view in views for at in range(0, len(view), _SEND_BYTES)
            ]
            super().send_packed_command(pieces, check_health)
            # A tunnel on the way may yet hold the last of it.
            on_the_way = min(sum(map(len, pieces)), _TUNNEL_BYTES)
            self._sock.settimeout(self.socket_timeout + on_the_way / _SLOWEST_BYTES_PER_SECOND)

    return InPieces


@cache
def _script_text(name: str) -> bytes:
    folder = resources.files("haloq.api.store") / "scripts"
    return (folder / "common.lua").read_bytes() + (folder / f"{name}.lua").read_bytes()
