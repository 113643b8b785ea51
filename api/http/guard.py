"""What is checked before a body is read: who is asking, and how much they send."""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from haloq.api.http.errors import error_response
from haloq.api.http.settings import ServerSettings
from haloq.api.wire.source import ENDPOINTS

JSON_BODY_BYTES = 2**17
CALL_BYTES = 32 * 2**20
JOB_BYTES = 8 * 2**20  # of the page's list of files and questions
_FORM_BYTES = 2**16  # around an uploaded file
_AZURE_PREFIX = re.compile(r"^/openai(/v1|/deployments/.+?(?=/(chat/)?completions$))?(?=/)")
_PAGE_FILES = re.compile(r"/|/static/[\w.-]+")
_PAGE_HEADER = "x-haloq-page"  # another site's page cannot send it without a consent that we never give
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_FOR_BROWSERS = {
    "content-security-policy": _POLICY,
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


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
        elif scope["path"] == "/page/uploads":
            limit_bytes = self._settings.upload_bytes
            complaint = too_large(limit_bytes)
        elif scope["path"] == "/page/batches":
            limit_bytes, complaint = JOB_BYTES, f"files and questions may take {JOB_BYTES:,} bytes to list"

        async def send_for_browsers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in _FOR_BROWSERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        refusal = self._refuse_stranger(scope["path"], headers)
        if refusal is None and int(headers.get("content-length", 0)) > limit_bytes:
            refusal = error_response(413, complaint)
        if refusal:
            return await refusal(scope, receive, send_for_browsers)
        received_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes > limit_bytes:
                raise HTTPException(413, complaint)
            return message

        await self._app(scope, receive_within_limit, send_for_browsers)

    def _refuse_stranger(self, path: str, headers: Headers) -> Response | None:
        is_page_file = bool(_PAGE_FILES.fullmatch(path))
        if key := self._settings.api_key:
            if is_page_file:  # it then asks for the key, and sends it as any client does
                return None
            azures = f"bearer {headers.get('api-key', '')}"
            scheme, _, given = headers.get("authorization", azures).partition(" ")
            if scheme.lower() == "bearer" and hmac.compare_digest(
                given.strip().encode("latin-1"), key.encode()
            ):
                return None
            return error_response(401, "the API key is missing or wrong", "invalid_api_key")
        # Without a key we serve this machine's programs and our own page, and no other page.
        # A name that another site has pointed at this machine fails as the host.
        host = headers.get("host", "")
        is_local = is_loopback(host) or is_loopback(host.rpartition(":")[0])
        if is_local and (is_page_file or not _is_from_another_page(path, headers)):
            return None
        return error_response(403, "to serve other pages or host names, start with HALOQ_API_KEY set")


def _is_from_another_page(path: str, headers: Headers) -> bool:
    if headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        return True
    if not path.startswith("/page/"):
        return "origin" in headers
    own = [f"{scheme}://{headers['host']}" for scheme in ("http", "https")]
    return _PAGE_HEADER not in headers or headers.get("origin", own[0]) not in own
