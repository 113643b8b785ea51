"""The HTTP application."""

from fastapi import FastAPI

from haloq.api.http.batch_routes import batch_routes
from haloq.api.http.errors import AsciiJsonResponse, answer_errors
from haloq.api.http.file_routes import file_routes
from haloq.api.http.guard import Guard
from haloq.api.http.keeper import Keeper
from haloq.api.http.live_routes import live_routes
from haloq.api.http.page.assets import asset_routes
from haloq.api.http.page.routes import page_routes
from haloq.api.http.settings import ServerSettings
from haloq.api.http.uploads import Uploads
from haloq.api.store.batches import Batches
from haloq.api.store.connection import Connection
from haloq.api.store.files import Files


def create_app(settings: ServerSettings) -> FastAPI:
    connection = Connection(settings.redis_url)
    batches, files = Batches(connection, settings.spool_folder), Files(connection)
    Keeper(batches, Uploads(settings.upload_folder)).start()
    app = FastAPI(openapi_url=None, redirect_slashes=False, default_response_class=AsciiJsonResponse)
    app.include_router(file_routes(settings, files, batches))
    app.include_router(batch_routes(settings, files, batches))
    app.include_router(live_routes(settings, connection))
    app.include_router(page_routes(settings, batches))
    app.include_router(asset_routes())
    app.add_middleware(Guard, settings=settings)
    answer_errors(app)
    return app
