"""`haloq worker`."""

import logging
from dataclasses import replace
from typing import Annotated

import typer

from haloq.api.wire.errors import HaloqError
from haloq.worker.cli.option_groups import with_option_groups
from haloq.worker.cli.options import EngineOptions, require_engine, setting
from haloq.worker.cli.service_options import CheckpointOptions, RedisUrl, model_names, warn_about
from haloq.worker.cli.units import parse_duration
from haloq.worker.settings import EngineSettings

LEAST_SECONDS = 2.0

app = typer.Typer()


@app.command()
@with_option_groups
def worker(
    redis: RedisUrl,
    engine: EngineOptions,
    checkpoints: CheckpointOptions,
    name: Annotated[
        list[str] | None, setting("name", "Another name that requests may give as `model`. May repeat.")
    ] = None,
    idle_unload: Annotated[
        str | None, setting("idle-unload", "Free the memory after so long without work.", metavar="TIME")
    ] = None,
    lease: Annotated[
        str, setting("lease", "How long others wait for this worker if it dies.", metavar="TIME")
    ] = "30s",
    stall_timeout: Annotated[
        str, setting("stall-timeout", "Restart an engine that is stuck for so long.", metavar="TIME")
    ] = "10m",
    metrics_port: Annotated[
        int | None,
        setting("metrics-port", "Serve /metrics, /health and /ready. 0 takes a free one.", min=0, max=65535),
    ] = None,
    metrics_host: Annotated[str, setting("metrics-host", "Their address. They need no key.")] = "127.0.0.1",
) -> None:
    """Serve batches from a shared Redis until stopped."""
    require_engine()
    from haloq.api.store.connection import Connection
    from haloq.monitoring.host import cgroup_memory, host_memory
    from haloq.worker.cli.listening import listen
    from haloq.worker.service.dispatcher import Dispatcher
    from haloq.worker.service.exporter import worker_routes
    from haloq.worker.service.logs import start_logging
    from haloq.worker.service.settings import PROCESS_BYTES, WorkerSettings
    from haloq.worker.service.supervisor import Supervisor

    lease_seconds, stall_seconds = parse_duration(lease), parse_duration(stall_timeout)
    if min(lease_seconds, stall_seconds) < LEAST_SECONDS:
        raise HaloqError(f"--lease and --stall-timeout must be at least {LEAST_SECONDS:g} seconds")
    idle_unload_seconds = None if idle_unload is None else parse_duration(idle_unload)
    start_logging()
    connection = Connection(redis, retries=10)  # Redis may be starting too
    warn_about(connection)
    held_bytes = min(memory.total_bytes for memory in (host_memory(), cgroup_memory()) if memory) // 256
    other_bytes = PROCESS_BYTES + 2 * held_bytes + connection.local_growth_bytes()
    connection.close()
    engine_settings = replace(checkpoints.applied_to(engine.settings()), other_processes_bytes=other_bytes)
    settings = WorkerSettings(
        redis_url=redis,
        engine=engine_settings,
        names=tuple(dict.fromkeys([*model_names(engine.model), *(name or [])])),
        vision=_has_vision(engine_settings),
        held_bytes=held_bytes,
        lease_seconds=lease_seconds,
        stall_seconds=stall_seconds,
        idle_unload_seconds=idle_unload_seconds,
    )
    dispatcher = Dispatcher(Supervisor(settings))
    if metrics_port is not None:
        listener, url = listen(metrics_host, metrics_port)
        worker_routes(settings, dispatcher.metrics).serve(listener)
        logging.getLogger(__name__).info("metrics are at %s/metrics", url)
    dispatcher.run()


def _has_vision(settings: EngineSettings) -> bool:
    from haloq.worker.files.gguf import open_gguf
    from haloq.worker.files.layouts.vision import open_vision

    return bool(open_vision(open_gguf(settings.model, header_only=True), settings.vision, header_only=True))
