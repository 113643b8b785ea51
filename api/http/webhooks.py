"""Posts events to the operator's address, signed as OpenAI signs its own (the Standard Webhooks scheme)."""

import base64
import binascii
import hmac
import http.client
import logging
import threading
import time
from contextlib import closing, suppress
from urllib.parse import urlsplit

from haloq.api.store.connection import Connection
from haloq.api.store.events import KEEP_SECONDS, Event, Events
from haloq.api.wire.errors import HaloqError, StoreFullError

_POLL_SECONDS = 0.5
_TIMEOUT_SECONDS = 10.0
_LONGEST_PAUSE_SECONDS = 3600.0
_log = logging.getLogger(__name__)


class Webhook:
    def __init__(self, url: str, secret: str) -> None:
        try:
            self._url = parts = urlsplit(url)
            is_plain = url.isascii() and url.isprintable() and " " not in url and not parts.username
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or not is_plain:
                raise ValueError
        except ValueError:
            raise HaloqError("--webhook-url must read like https://HOST/PATH, with no password") from None
        self._key = secret.encode()
        if secret.startswith("whsec_"):
            try:
                self._key = base64.b64decode(secret.removeprefix("whsec_"))
            except (binascii.Error, ValueError):
                self._key = b""
        if not self._key:
            raise HaloqError("--webhook-url needs a --webhook-secret: any text, or whsec_ and then base64")

    def start(self, redis_url: str) -> None:
        """Whatever ends after this returns is sent, at least once, by this process or another."""
        events = Events(Connection(redis_url))
        if waiting := events.take():
            with suppress(StoreFullError):  # it is then due again when its lease ends
                events.put_off(waiting, 0)
        threading.Thread(target=self._run, args=[events], daemon=True).start()

    def _run(self, events: Events) -> None:
        while True:
            with suppress(HaloqError):  # events keep while Redis is down
                while event := events.take():
                    self._deliver(events, event)
            time.sleep(_POLL_SECONDS)

    def _deliver(self, events: Events, event: Event) -> None:
        problem, name = self._post(event), event.fields["id"]
        if problem is None:
            events.remove(event)
        elif event.age_seconds > KEEP_SECONDS:
            _log.error("giving up on the webhook for %s: %s", name, problem)
            events.remove(event)
        else:
            seconds = min(max(event.age_seconds, 1), _LONGEST_PAUSE_SECONDS)  # so the pauses double
            _log.warning("the webhook for %s failed: %s. Trying again in %.0f s", name, problem, seconds)
            events.put_off(event, seconds)

    def _post(self, event: Event) -> str | None:
        """Says what went wrong. No redirect is followed, so an event goes to the one address or nowhere."""
        name, now, url = event.fields["id"], str(int(time.time())), self._url
        signature = hmac.digest(self._key, f"{name}.{now}.".encode() + event.content, "sha256")
        headers = {
            "content-type": "application/json",
            "webhook-id": name,
            "webhook-timestamp": now,
            "webhook-signature": "v1," + base64.b64encode(signature).decode(),
        }
        connect = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        try:
            with closing(connect(url.netloc, timeout=_TIMEOUT_SECONDS)) as link:
                link.request(
                    "POST", (url.path or "/") + (url.query and f"?{url.query}"), event.content, headers
                )
                status = link.getresponse().status
        except (OSError, ValueError, http.client.HTTPException) as error:
            return getattr(error, "strerror", None) or type(error).__name__
        return None if 200 <= status < 300 else f"status {status}"
