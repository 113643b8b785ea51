"""The ends of batches and firings, from the script that ended them until a webhook has taken them."""

import json
from dataclasses import dataclass
from typing import Any

from haloq.api.store.connection import Connection

KEEP_SECONDS = 3 * 86400
_KEY = "haloq:events"
_LEASE_SECONDS = 30


@dataclass(frozen=True)
class Event:
    content: bytes  # OpenAI's JSON
    taken_at: float  # by Redis's clock

    @property
    def fields(self) -> dict[str, Any]:
        return dict(json.loads(self.content))

    @property
    def age_seconds(self) -> float:
        return self.taken_at - float(self.fields["created_at"])


class Events:
    """Redis notes events only while someone has lately asked for them."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def take(self) -> Event | None:
        reply = self._connection.run("next_event", lease_seconds=_LEASE_SECONDS, wanted_seconds=KEEP_SECONDS)
        return Event(reply[0], float(reply[1])) if reply else None

    def put_off(self, event: Event, seconds: float) -> None:
        with self._connection.commands() as redis:
            redis.zadd(_KEY, {event.content: event.taken_at + seconds}, xx=True)

    def remove(self, event: Event) -> None:
        with self._connection.commands() as redis:
            redis.zrem(_KEY, event.content)
