"""What is checked before a body is read: who is asking, and how much they send."""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from haloq.api.http.errors import error_response
from haloq.api.http.settings import ServerSettings
from haloq.api.wire.source import ENDPOINTS

JSON_BODY_BYTES = 2**17
CALL_BYTES = 32 * 2**20
_FORM_BYTES = 2**16  # around an uploaded file
_AZURE_PREFIX = re.compile(r"^/openai(/v1|/deployments/.+?(?=/(chat/)?completions$))?(?=/)")


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def too_large(limit_bytes: int) -> str:
    return f"an upload may have at most {limit_bytes:,} bytes: split the file, or raise --max-upload"


class Guard:
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        scope["path"] = _AZURE_PREFIX.sub("/v1", scope["path"])
        limit_bytes = CALL_BYTES if scope["path"] in ENDPOINTS else JSON_BODY_BYTES
        complaint = f"a request may have at most {limit_bytes:,} bytes"
        if scope["path"] == "/v1/files":
            limit_bytes = self._settings.upload_bytes + _FORM_BYTES
            complaint = too_large(self._settings.upload_bytes)
        refusal = self._refuse_stranger(headers)
        if refusal is None and int(headers.get("content-length", 0)) > limit_bytes:
            refusal = error_response(413, complaint)
        if refusal:
            return await refusal(scope, receive, send)
        received_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes > limit_bytes:
                raise HTTPException(413, complaint)
            return message

        await self._app(scope, receive_within_limit, send)

    def _refuse_stranger(self, headers: Headers) -> Response | None:
        if key := self._settings.api_key:
            azures = f"bearer {headers.get('api-key', '')}"
            scheme, _, given = headers.get("authorization", azures).partition(" ")
            if scheme.lower() == "bearer" and hmac.compare_digest(
                given.strip().encode("latin-1"), key.encode()
            ):
                return None
            return error_response(401, "the API key is missing or wrong", "invalid_api_key")
        # Without a key we serve this machine's programs, and no web page that its browser has open.
        host = headers.get("host", "")
        if "origin" in headers or not (is_loopback(host) or is_loopback(host.rpartition(":")[0])):
            return error_response(403, "to serve browsers or other host names, start with HALOQ_API_KEY set")
        return None
