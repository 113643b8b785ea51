"""/page. Only the page calls these, so they may change with it."""

import tempfile
from collections.abc import Iterator
from typing import IO, Annotated, Any, Literal

from fastapi import APIRouter, Path, Query, Request
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool

from haloq.api.http.errors import CallError
from haloq.api.http.page.job import MAX_FILES, SAMPLE_ROWS, Job
from haloq.api.http.page.jobs import Jobs
from haloq.api.http.page.overview import batch_view, model_names, overview
from haloq.api.http.page.result_index import Filter
from haloq.api.http.page.result_table import ResultTables, layout_of
from haloq.api.http.settings import ServerSettings
from haloq.api.http.uploads import Uploads
from haloq.api.sources.outputs import format_writer
from haloq.api.sources.tables.table_file import SUFFIXES as TABLE_SUFFIXES
from haloq.api.store.batches import Batches
from haloq.api.store.leases import live_workers
from haloq.api.store.wakeups import wake_workers
from haloq.api.wire.errors import HaloqError, NotFoundError
from haloq.api.wire.status import Batch

Json = dict[str, Any]

_BLOCK_BYTES = 2**18


def page_routes(settings: ServerSettings, batches: Batches) -> APIRouter:
    router, uploads = APIRouter(prefix="/page", include_in_schema=False), Uploads(settings.upload_folder)
    jobs, tables = Jobs(batches, uploads, settings.keep_seconds), ResultTables(batches)

    def find(batch_id: str) -> Batch:
        try:
            return batches.status(batch_id)
        except NotFoundError:
            if (feed := jobs.feed_of(batch_id)) and feed.problem:  # refused as a whole
                raise NotFoundError(feed.problem) from None
            raise

    @router.get("/overview")
    def show_overview(count: Annotated[int, Query(ge=1, le=1000)] = 20) -> Json:
        return overview(batches, jobs, count)

    @router.get("/setup")
    def show_setup() -> Json:
        return {
            "models": model_names(live_workers(batches.connection)),
            "file_bytes": settings.upload_bytes,
            "files": MAX_FILES,
            "sample_rows": SAMPLE_ROWS,
            "table_suffixes": TABLE_SUFFIXES,
        }

    @router.post("/uploads")
    async def upload(request: Request, name: Annotated[str, Query(max_length=512)]) -> Json:
        with uploads.adding(name) as (upload_id, write):
            async for block in request.stream():
                await run_in_threadpool(write, block)
        return {"id": upload_id}

    @router.post("/batches")
    async def start(request: Request) -> Json:
        return {"id": await run_in_threadpool(jobs.start, Job.model_validate_json(await request.body()))}

    @router.get("/batches/{batch_id}")
    def show_batch(batch_id: str, only: Filter = "all", page: Annotated[int, Query(ge=0)] = 0) -> Json:
        batch = find(batch_id)
        view = batch_view(batch, live_workers(batches.connection), jobs)
        return {"batch": view, "table": tables.page(batch, only, page)}

    @router.get("/batches/{batch_id}/rows/{position}")
    def show_row(batch_id: str, position: Annotated[int, Path(ge=0)]) -> Json:
        return tables.row(find(batch_id), position)

    @router.get("/batches/{batch_id}/job")
    def show_job(batch_id: str) -> Json:
        return jobs.job_of(find(batch_id)).model_dump()

    @router.post("/batches/{batch_id}/cancel")
    def cancel(batch_id: str) -> Json:
        batches.stop(find(batch_id).id, "cancelled")
        return {}

    @router.post("/batches/{batch_id}/retry")
    def retry(batch_id: str, max_tokens: Annotated[int | None, Query(ge=1)] = None) -> Json:
        batch = find(batch_id)
        if batch.moved_to and max_tokens:
            raise HaloqError("its results outgrew Redis, so they cannot be lengthened: ask anew")
        if (batch.moved_to or not batch.sealed) and jobs.has(batch):
            if batch.finished:
                return {"id": jobs.start(jobs.job_of(batch), earlier_id=batch.id)}
            jobs.resume(batch)
        elif batches.retry(batch.id, max_tokens):
            wake_workers(batches.connection, batch.id)
        else:
            raise HaloqError("nothing here can run again: mend the files or rows that failed, and ask anew")
        return {"id": batch.id}

    @router.delete("/batches/{batch_id}")
    def delete(batch_id: str) -> Json:
        batch = find(batch_id)
        batches.delete(batch.id)
        jobs.forget(batch)
        return {}

    @router.get("/batches/{batch_id}/results.{form}")
    def download(batch_id: str, form: Literal["xlsx", "csv"]) -> StreamingResponse:
        """Written whole first, so that a failure is an error and never a short file."""
        batch = find(batch_id)
        try:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            with format_writer(file, layout_of(batch), form) as write:
                for result in batches.results(batch.id):
                    write(result)
        except OSError as error:
            raise CallError(507, f"the server cannot write the file: {error.strerror}") from None
        return StreamingResponse(_blocks(file), media_type="application/octet-stream")

    return router


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while block := file.read(_BLOCK_BYTES):
            yield block
