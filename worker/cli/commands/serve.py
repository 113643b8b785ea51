"""`haloq serve`."""

import logging
import math
from typing import Annotated

import typer

from haloq.api.wire.errors import HaloqError
from haloq.worker.cli.options import setting
from haloq.worker.cli.service_options import Keep, RedisUrl, warn_about
from haloq.worker.cli.units import parse_duration, parse_size

app = typer.Typer()


@app.command()
def serve(
    redis: RedisUrl,
    port: Annotated[int, setting("port", "0 takes a free one.", min=0, max=65535)] = 8000,
    host: Annotated[str, setting("host", "Any address but loopback needs an API key.")] = "127.0.0.1",
    api_key: Annotated[
        str | None, setting("api-key", "What clients must send.", metavar="KEY", show_default=False)
    ] = None,
    max_upload: Annotated[str, setting("max-upload", "The largest file.", metavar="SIZE")] = "256MiB",
    keep: Keep = "30d",
    enforce_windows: Annotated[
        bool, setting("enforce-windows", "Expire a batch when its completion_window ends.")
    ] = False,
) -> None:
    """Serve the OpenAI Files and Batch API."""
    import uvicorn

    from haloq.api.http.app import create_app
    from haloq.api.http.guard import is_loopback
    from haloq.api.http.settings import ServerSettings
    from haloq.api.store.batches import check_keep_seconds
    from haloq.api.store.connection import Connection
    from haloq.monitoring.server import MonitoredServer
    from haloq.worker.cli.listening import listen
    from haloq.worker.service.logs import start_logging

    if not api_key and not is_loopback(host):
        raise HaloqError(f"listening on {host!r} needs an API key: set HALOQ_API_KEY, or --api-key")
    keep_seconds = math.ceil(parse_duration(keep))
    check_keep_seconds(keep_seconds)
    settings = ServerSettings(redis, api_key, parse_size(max_upload), keep_seconds, enforce_windows)
    start_logging()
    warn_about(Connection(redis, retries=10))  # Redis may be starting too
    listener, url = listen(host, port)
    application = MonitoredServer(create_app(settings), redis)
    logging.getLogger(__name__).info("serving %s/v1", url)
    config = uvicorn.Config(application, log_config=None, access_log=False, timeout_graceful_shutdown=5)
    uvicorn.Server(config).run([listener])
