"""/v1/models, and the endpoints that answer while the client waits."""

import json
import threading
from collections.abc import Awaitable, Callable
from contextlib import closing, nullcontext
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from haloq.api.documents.file_parts import FileParts, has_files
from haloq.api.http.chunks import Chunks
from haloq.api.http.relay import Relay
from haloq.api.http.response_events import ResponseEvents
from haloq.api.http.serving import model_objects, require_worker, unknown_model
from haloq.api.http.settings import ServerSettings
from haloq.api.sources.jsonl import checked_body
from haloq.api.store.connection import Connection
from haloq.api.store.leases import live_workers
from haloq.api.store.live import LiveCall
from haloq.api.wire.bodies import (
    DEFAULT_COMPLETION_TOKENS,
    MOST_ANSWER_LOGPROBS,
    Body,
    CompletionBody,
    parse_body,
)
from haloq.api.wire.endpoints import COMPLETIONS_URL, RESPONSES_URL, Json
from haloq.api.wire.errors import RequestError
from haloq.api.wire.fields import invalid
from haloq.api.wire.source import ENDPOINTS

_MOST_PROMPTS = 128


def live_routes(settings: ServerSettings, connection: Connection) -> APIRouter:
    router = APIRouter()

    @router.get("/v1/models")
    def list_models() -> Json:
        """Lists the model names that running workers serve."""
        return {"object": "list", "data": model_objects(live_workers(connection))}

    @router.get("/v1/models/{model:path}")
    def retrieve_model(model: str) -> Json:
        """Describes one model that a running worker serves."""
        workers = live_workers(connection)
        for described in model_objects(workers):
            if described["id"] == model:
                return described
        raise unknown_model(model[:512], workers)

    reading = threading.Lock()  # one reader process at a time, since each may take 1 GiB

    def open_call(url: str, content: bytes) -> Response:
        body = checked_body(_decoded(content))
        with reading if has_files(body) else nullcontext(), closing(FileParts()) as files:
            body, remarks = files.read(body)
        streamed, with_usage = _take_stream_fields(body)
        bodies = _one_for_each_prompt(body) if url == COMPLETIONS_URL else [body]
        parsed = [parse_body(url, each) for each in bodies][-1]
        _require_bounded(parsed, len(bodies))
        choices = parsed.n
        model = body.get("model") or ""

        def check_workers() -> None:
            require_worker(model, live_workers(connection))

        check_workers()
        call = LiveCall(connection, streamed)
        call.open(url, bodies, settings.most_live_calls, remarks or None)
        if not streamed:
            return Relay(call, check_workers, choices, None)
        events = ResponseEvents(body) if url == RESPONSES_URL else Chunks(choices * len(bodies), with_usage)
        return Relay(call, check_workers, choices, events)

    def route_for(url: str) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            """Answers a live call, whole or as a stream."""
            return await run_in_threadpool(open_call, url, await request.body())

        return answer

    for url in ENDPOINTS:
        router.post(url)(route_for(url))
    return router


def _decoded(content: bytes) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is not JSON: {error}", "invalid_json") from None


def _take_stream_fields(body: Json) -> tuple[bool, bool]:
    """What is left is the body of a batch's line."""
    streamed, options = body.pop("stream", None), body.pop("stream_options", None) or {}
    if not isinstance(streamed, bool | None):
        raise invalid("stream", "should be true or false")
    if not isinstance(options, dict):
        raise invalid("stream_options", "should be an object")
    return bool(streamed), bool(options.get("include_usage"))


def _require_bounded(body: Body, prompts: int) -> None:
    """The answers to a list of prompts are one response, so they share one request's limit."""
    if prompts > 1 and isinstance(body, CompletionBody) and body.logprobs is not None:
        count = prompts * body.n * (body.token_limit or DEFAULT_COMPLETION_TOKENS) * (body.logprobs + 1)
        if count > MOST_ANSWER_LOGPROBS:
            raise invalid(
                "logprobs",
                f"the answers could have {count} log-probabilities, and a call may have "
                f"{MOST_ANSWER_LOGPROBS}; send fewer prompts at once, or a batch",
            )


def _one_for_each_prompt(body: Json) -> list[Json]:
    prompts = body.get("prompt")
    if not (isinstance(prompts, list) and prompts and all(isinstance(each, str | list) for each in prompts)):
        return [body]
    if len(prompts) > _MOST_PROMPTS:
        raise invalid(
            "prompt", f"lists {len(prompts)} prompts, and a call may have {_MOST_PROMPTS}; send a batch"
        )
    return [body | {"prompt": [prompt]} for prompt in prompts]
