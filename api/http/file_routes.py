"""/v1/files."""

import operator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException

from haloq.api.http.guard import too_large
from haloq.api.http.objects import file_object, page
from haloq.api.http.result_files import ResultFile
from haloq.api.http.settings import ServerSettings
from haloq.api.store.batches import Batches
from haloq.api.store.files import File, Files
from haloq.api.wire.errors import RequestError

ExpirySeconds = Annotated[int, Field(ge=3600, le=2_592_000)]


class _Upload(BaseModel):
    purpose: Literal["batch"]
    anchor: Literal["created_at"] = Field("created_at", alias="expires_after[anchor]")
    seconds: ExpirySeconds | None = Field(None, alias="expires_after[seconds]")


def file_routes(settings: ServerSettings, files: Files, batches: Batches) -> APIRouter:
    router = APIRouter(prefix="/v1/files")

    def find(file_id: str) -> File | ResultFile:
        return ResultFile.find(batches, file_id) or files.get(file_id)

    @router.post("")
    async def upload(request: Request) -> dict[str, Any]:
        """Stores a JSONL file of requests. Its `purpose` must be `batch`."""
        async with request.form(max_files=1, max_fields=8, max_part_size=1024) as form:
            fields = _Upload.model_validate(dict(form))
            if not isinstance(content := form.get("file"), UploadFile):
                raise RequestError("the multipart form needs a file named `file`", param="file")
            if (content.size or 0) > settings.upload_bytes:
                raise HTTPException(413, too_large(settings.upload_bytes))
            name, keep_seconds = (content.filename or "")[:512], fields.seconds or settings.keep_seconds
            return file_object(await run_in_threadpool(files.add, content.file, name, keep_seconds))

    @router.get("")
    def list_files(
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
        order: Literal["asc", "desc"] = "desc",
        purpose: str | None = None,
    ) -> dict[str, Any]:
        """Lists the uploads and the result files."""
        found: list[File | ResultFile] = []
        if purpose in (None, "batch"):
            found += files.all()
        if purpose in (None, "batch_output"):
            found += (file for batch in batches.newest_first() for file in ResultFile.of(batches, batch))
        found.sort(key=lambda file: (file.created_at, file.id), reverse=order == "desc")
        if after is not None:
            cursor = (ResultFile.created_at_of(batches, after) or files.created_at(after), after)
            follows = operator.lt if order == "desc" else operator.gt
            found = [file for file in found if follows((file.created_at, file.id), cursor)]
        return page(found, limit, _described)

    @router.get("/{file_id}")
    def retrieve(file_id: str) -> dict[str, Any]:
        """Describes a file."""
        return _described(find(file_id))

    @router.get("/{file_id}/content")
    def download(file_id: str) -> StreamingResponse:
        """Returns a file's content."""
        file = find(file_id)
        blocks = file.content() if isinstance(file, ResultFile) else files.content(file)
        return StreamingResponse(blocks, media_type="application/octet-stream")

    @router.delete("/{file_id}")
    def delete(file_id: str) -> dict[str, Any]:
        """Deletes a file. Deleting an output or error file removes those results."""
        file = find(file_id)
        if isinstance(file, ResultFile):
            batches.discard_all(file.batch, file.kind)
        else:
            files.delete(file)
        return {"id": file.id, "object": "file", "deleted": True}

    return router


def _described(file: File | ResultFile) -> dict[str, Any]:
    return file_object(file.describe() if isinstance(file, ResultFile) else file)
