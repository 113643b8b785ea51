"""Every error as OpenAI's error body."""

import json
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from haloq.api.store.live import TooManyCallsError
from haloq.api.wire.deltas import ChangedAnswerError
from haloq.api.wire.errors import HaloqError, NotFoundError, RequestError, StoreError, StoreFullError
from haloq.api.wire.long_json import json_pieces


class AsciiJsonResponse(Response):
    """Escaped, so that any string that a user gave us can be given back."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return b"".join(json_pieces(content))


class CallError(HaloqError):
    """With the status and OpenAI's error fields."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = (
            "server_error"
            if status >= 500
            else "rate_limit_error"
            if status == 429
            else "invalid_request_error"
        )
        self.fields = {"message": message, "type": kind, "param": param, "code": code}

    def response(self) -> Response:
        may_pass = self.status in (429, 503)
        headers = {"x-should-retry": json.dumps(may_pass)} | (
            {"retry-after": "1"} if self.status == 429 else {}
        )
        return AsciiJsonResponse({"error": self.fields}, self.status, headers)


def error_response(status: int, message: str, code: str | None = None, param: str | None = None) -> Response:
    return CallError(status, message, code, param).response()


def answer_errors(app: FastAPI) -> None:
    async def answer(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException) and error.status_code == 404 and "route" not in request.scope:
            error = _unknown_route(request.method, request.url.path)
        return as_call_error(error).response()

    foreseen = (HaloqError, HTTPException, RequestValidationError, ValidationError, ClientDisconnect, OSError)
    for kind in foreseen:
        app.add_exception_handler(kind, answer)


def _unknown_route(method: str, path: str) -> CallError:
    if path.startswith(("/v1/responses/", "/v1/conversations", "/v1/chat/completions/")):
        reason = "haloq stores no responses or conversations"
    elif path.startswith("/v1/"):
        reason = "haloq has models, chat/completions, completions, responses, files and batches"
    else:
        reason = "OpenAI's routes are under /v1, so end the base URL with that"
    return CallError(404, f"{method} {path[:200]} is not served: {reason}", "unknown_url")


def as_call_error(error: Exception) -> CallError:
    match error:
        case CallError():
            return error
        case TooManyCallsError():
            return CallError(429, str(error), "rate_limit_exceeded")
        case ChangedAnswerError():
            return CallError(503, str(error), "answer_changed")
        case StoreFullError():
            return CallError(507, str(error), "storage_full")
        case StoreError():
            return CallError(503, str(error), "storage_unavailable")
        case NotFoundError():
            return CallError(404, str(error), "not_found")
        case RequestError():
            return CallError(400, error.message, error.code, error.param)
        case OSError() | HTTPException(__cause__=OSError()):  # uploads pass through temporary files
            reason = getattr(error.__cause__, "strerror", None) or getattr(error, "strerror", None)
            return CallError(507, f"the server cannot use its disk: {reason}", "storage_full")
        case HTTPException():
            return CallError(error.status_code, error.detail)
        case RequestValidationError() | ValidationError():
            first = error.errors()[0]
            param = ".".join(str(part)[:64] for part in first["loc"] if part != "query")
            return CallError(400, f"{param or 'the body'}: {first['msg']}", "invalid_request", param or None)
    return CallError(400, str(error))
