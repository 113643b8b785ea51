"""The page's own files. They hold no data, so anyone who may reach the server may load them."""

from importlib import resources
from pathlib import PurePath

from fastapi import APIRouter, Response

from haloq.api.wire.errors import NotFoundError

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def asset_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    files = (resources.files(__package__) / "static").iterdir()
    contents = {file.name: file.read_bytes() for file in files if PurePath(file.name).suffix in _MEDIA_TYPES}

    @router.get("/static/{name}")
    async def asset(name: str) -> Response:
        if name not in contents:
            raise NotFoundError(f"the page has no file {name[:64]!r}")
        return Response(contents[name], media_type=_MEDIA_TYPES[PurePath(name).suffix])

    @router.api_route("/", methods=["GET", "HEAD"])
    async def index() -> Response:
        return await asset("index.html")

    return router
