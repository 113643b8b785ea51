"""`haloq serve`."""

import logging
import math
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Annotated, Any

import typer

from haloq.api.wire.errors import HaloqError
from haloq.worker.cli.option_groups import with_option_groups
from haloq.worker.cli.options import require_engine, setting
from haloq.worker.cli.service_options import Keep, WebhookOptions, warn_about
from haloq.worker.files.folders import box_redis_url, home_folder, results_folder
from haloq.worker.units import parse_duration, parse_size

if TYPE_CHECKING:
    from socket import socket

app = typer.Typer()


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
@with_option_groups
def serve(
    invocation: typer.Context,
    webhook: WebhookOptions,
    model: Annotated[
        list[str] | None, setting("model", "Also run a worker for this model. May repeat.", metavar="M")
    ] = None,
    redis: Annotated[
        str | None,
        setting("redis", "A shared Redis, in place of an embedded one.", metavar="URL", show_default=False),
    ] = None,
    redis_memory: Annotated[
        str, setting("redis-memory", "The most that an embedded Redis holds.", metavar="SIZE")
    ] = "512MiB",
    port: Annotated[
        int, setting("port", "The port to listen on. 0 takes a free one.", min=0, max=65535)
    ] = 8000,
    host: Annotated[
        str, setting("host", "The address to listen on. Any but loopback needs an API key.")
    ] = "127.0.0.1",
    api_key: Annotated[
        str | None,
        setting("api-key", "The bearer token that clients must send.", metavar="KEY", show_default=False),
    ] = None,
    max_upload: Annotated[
        str, setting("max-upload", "The largest file to accept.", metavar="SIZE")
    ] = "256MiB",
    max_live_calls: Annotated[
        int, setting("max-live-calls", "The most live calls at once. Others get status 429.", min=1)
    ] = 64,
    keep: Keep = "30d",
    enforce_windows: Annotated[
        bool, setting("enforce-windows", "Expire a batch when its completion_window ends.")
    ] = False,
) -> None:
    """Serve OpenAI's API (live calls, files and batches) and a web page.

    With --model it also runs a worker, which takes the options of `haloq worker`. Without --redis it also
    runs a Redis and a scheduler.
    """
    from haloq.api.http.app import create_app
    from haloq.api.http.guard import is_loopback
    from haloq.api.http.settings import ServerSettings
    from haloq.api.store.batches import check_keep_seconds
    from haloq.api.store.connection import Connection
    from haloq.monitoring.server import MonitoredServer
    from haloq.worker.cli.listening import listen
    from haloq.worker.service.local.box import BoxCommand, box_redis
    from haloq.worker.service.logs import start_logging

    if not api_key and not is_loopback(host):
        raise HaloqError(f"listening on {host!r} needs an API key: set HALOQ_API_KEY, or --api-key")
    keep_seconds, upload_bytes = math.ceil(parse_duration(keep)), parse_size(max_upload)
    check_keep_seconds(keep_seconds)
    if redis == box_redis_url() and not _is_typed(invocation, "redis"):
        redis = None  # that of an earlier start
    worker_arguments = _worker_arguments(invocation, model or [], redis)
    sender = webhook.sender()
    start_logging()
    listener, url = listen(host, port)
    with ExitStack() as stack:
        chores: list[Callable[[], None]] = []
        if not redis:
            embedded = stack.enter_context(box_redis(parse_size(redis_memory)))
            # Only here: the schedules of a shared Redis may name the folders of other machines.
            redis = embedded.url
            scheduler = stack.enter_context(closing(BoxCommand("scheduler", redis)))
            chores += [embedded.tend, scheduler.tend]
        warn_about(Connection(redis, retries=10))  # Redis may be starting too
        if sender:
            sender.start(redis)
        if worker_arguments is not None:
            signal.signal(signal.SIGTERM, _exit_in_order)
            worker = stack.enter_context(closing(BoxCommand("worker", redis, worker_arguments)))
            worker.wait_until_known()
            chores.append(worker.tend)
        settings = ServerSettings(
            redis,
            api_key,
            upload_bytes,
            keep_seconds,
            enforce_windows,
            max_live_calls,
            upload_folder=home_folder() / "uploads",
            spool_folder=results_folder(),
        )
        application = MonitoredServer(create_app(settings), redis)
        logging.getLogger(__name__).info("serving %s/v1 and the page at %s/", url, url)
        _run(application, listener, chores)


def _worker_arguments(invocation: typer.Context, models: list[str], redis: str | None) -> list[str] | None:
    """None for no worker. Settings may name a model and a Redis for the sake of a worker that runs apart."""
    is_typed = _is_typed(invocation, "model")
    if is_typed or (models and not redis):
        require_engine()
        return [*(f"--model={model}" for model in models if is_typed), *invocation.args]
    if invocation.args:
        name = invocation.args[0].partition("=")[0]
        raise HaloqError(f"{name} is no option of `haloq serve`. A worker's options need --model")
    if not redis:
        raise HaloqError("name a --model to serve from this box, or the --redis of your workers")
    return None


def _is_typed(invocation: typer.Context, name: str) -> bool:
    source = invocation.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def _exit_in_order(*_: object) -> None:
    """The worker then has time to save its work."""
    raise SystemExit(0)


def _run(application: Any, listener: "socket", chores: Sequence[Callable[[], None]]) -> None:
    import uvicorn

    failures: list[HaloqError] = []

    class Server(uvicorn.Server):
        async def on_tick(self, counter: int) -> bool:
            try:
                for chore in chores:
                    chore()
            except HaloqError as error:
                failures.append(error)
            return bool(failures) or await super().on_tick(counter)

    Server(uvicorn.Config(application, log_config=None, access_log=False, timeout_graceful_shutdown=5)).run(
        [listener]
    )
    if failures:
        raise failures[0]
