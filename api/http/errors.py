"""Every error as OpenAI's error body."""

import json
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from haloq.api.wire.errors import HaloqError, NotFoundError, RequestError, StoreError, StoreFullError


class AsciiJsonResponse(Response):
    """Escaped, so that any string that a user gave us can be given back."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()


def error_response(status: int, message: str, code: str | None = None, param: str | None = None) -> Response:
    kind = "invalid_request_error" if status < 500 else "server_error"
    body = {"error": {"message": message, "type": kind, "param": param, "code": code}}
    return AsciiJsonResponse(body, status, {"x-should-retry": "true" if status == 503 else "false"})


def answer_errors(app: FastAPI) -> None:
    for kind in (HaloqError, HTTPException, RequestValidationError, ValidationError, ClientDisconnect):
        app.add_exception_handler(kind, _answer)


async def _answer(_: Request, error: Exception) -> Response:
    match error:
        case StoreFullError():
            return error_response(507, str(error), "storage_full")
        case StoreError():
            return error_response(503, str(error), "storage_unavailable")
        case NotFoundError():
            return error_response(404, str(error), "not_found")
        case RequestError():
            return error_response(400, error.message, error.code, error.param)
        case HTTPException():
            return error_response(error.status_code, error.detail)
        case RequestValidationError() | ValidationError():
            first = error.errors()[0]
            param = ".".join(str(part)[:64] for part in first["loc"] if part != "query")
            return error_response(
                400, f"{param or 'the body'}: {first['msg']}", "invalid_request", param or None
            )
    return error_response(400, str(error))
