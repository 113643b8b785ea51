"""/v1/batches."""

import hashlib
import json
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers

from haloq.api.http.file_routes import ExpirySeconds
from haloq.api.http.intake import Intake
from haloq.api.http.objects import batch_object, page
from haloq.api.http.settings import ServerSettings
from haloq.api.store.batches import Batches
from haloq.api.store.files import Files
from haloq.api.store.leases import live_workers
from haloq.api.wire.errors import RequestError
from haloq.api.wire.source import ENDPOINTS, full_url
from haloq.api.wire.status import Batch

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_RETRY_SECONDS = 1800  # OpenAI's client waits 10 minutes for an answer, and tries twice more
_Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


class _Expiry(BaseModel):
    anchor: Literal["created_at"]
    seconds: ExpirySeconds


class _Creation(BaseModel):
    model_config = ConfigDict(extra="forbid")
    input_file_id: str
    endpoint: Annotated[str, AfterValidator(full_url)]
    completion_window: Annotated[str, Field(pattern=r"^[1-9][0-9]{0,4}[smhd]$")]
    metadata: Annotated[_Metadata, Field(max_length=16)] | None = None
    output_expires_after: _Expiry | None = None
    priority: Annotated[int, Field(ge=-100, le=100)] = 0  # ours


def batch_routes(settings: ServerSettings, files: Files, batches: Batches) -> APIRouter:
    router, intake = APIRouter(prefix="/v1/batches"), Intake(batches, files)

    def described(batch: Batch) -> dict[str, Any]:
        return batch_object(batch, live_workers(batches.connection))

    def create_batch(fields: _Creation, headers: Headers) -> dict[str, Any]:
        if fields.endpoint not in ENDPOINTS:
            message = f"endpoint must be {' or '.join(ENDPOINTS)}, not {fields.endpoint[:100]!r}"
            raise RequestError(message, "unsupported_endpoint", "endpoint")
        window, expiry = fields.completion_window, fields.output_expires_after
        digest = hashlib.sha256(json.dumps(fields.model_dump(), sort_keys=True).encode()).hexdigest()
        key, reuse_seconds = _key_against_twins(digest, headers)
        is_replay = reuse_seconds is None and batches.find(key) is not None
        # A replay's file may be gone by now.
        filename = None if is_replay else files.get(fields.input_file_id).filename
        origin = fields.model_dump(include={"input_file_id", "endpoint", "completion_window"})
        batch_id = batches.create(
            key,
            reuse_seconds=reuse_seconds,
            priority=fields.priority,
            keep_seconds=expiry.seconds if expiry else settings.keep_seconds,
            window_seconds=int(window[:-1]) * _UNIT_SECONDS[window[-1]] if settings.enforce_windows else None,
            metadata=fields.metadata,
            source_name=f"upload {filename}",
            origin=origin | {"request": digest},
        )
        batch = batches.status(batch_id)
        if batch.origin.get("request") != digest:
            raise RequestError(
                f"the Idempotency-Key belongs to {batch_id}, which has other fields", "key_in_use"
            )
        if batch.status == "validating" and not is_replay:
            # Taken now, since a client may delete the file as soon as we have answered.
            intake.enqueue(batch_id, intake.fetch(fields.input_file_id, fields.endpoint))
        return described(batch)

    @router.post("")
    async def create(request: Request) -> dict[str, Any]:
        """Makes a batch from an uploaded file, and returns it."""
        fields = _Creation.model_validate_json(await request.body())
        return await run_in_threadpool(create_batch, fields, request.headers)

    @router.get("")
    def list_batches(
        after: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
    ) -> dict[str, Any]:
        """Lists the batches, newest first."""
        workers = live_workers(batches.connection)
        return page(batches.newest_first(after), limit, lambda batch: batch_object(batch, workers))

    @router.get("/{batch_id}")
    def retrieve(batch_id: str) -> dict[str, Any]:
        """Returns a batch, with its status, its counts and the ids of its result files."""
        return described(batches.status(batch_id))

    @router.post("/{batch_id}/cancel")
    def cancel(batch_id: str) -> dict[str, Any]:
        """Stops a batch, and keeps its finished results."""
        batches.stop(batch_id, "cancelled")
        batch = batches.status(batch_id)
        if batch.status != "cancelled":
            raise RequestError(f"a batch that is {batch.status} cannot be cancelled", "batch_finished")
        return described(batch)

    return router


def _key_against_twins(request_digest: str, headers: Headers) -> tuple[str, int | None]:
    """The batch's key, and for how long an earlier batch with that key is the answer."""
    if given := headers.get("idempotency-key"):
        return f"http key {given}", None
    # OpenAI's clients send no key, but they count their retries.
    is_retry = headers.get("x-stainless-retry-count", "0") != "0"
    return f"http request {request_digest}", _RETRY_SECONDS if is_retry else 0
