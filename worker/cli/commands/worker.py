"""`haloq worker`."""

import logging
import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from haloq.api.wire.errors import HaloqError
from haloq.worker.cli.option_groups import with_option_groups
from haloq.worker.cli.options import EngineOptions, require_engine, setting
from haloq.worker.cli.service_options import (
    CheckpointOptions,
    RedisUrl,
    WebhookOptions,
    model_names,
    warn_about,
)
from haloq.worker.settings import EngineSettings
from haloq.worker.units import parse_duration

if TYPE_CHECKING:
    from haloq.worker.service.hours import Hours
    from haloq.worker.service.settings import ServedModel

LEAST_SECONDS = 2.0
_LIVE_SEQUENCES = 8

app = typer.Typer()


@dataclass(frozen=True)
class EngineOptionsForSeveral(EngineOptions):
    model: Annotated[  # type: ignore[assignment]
        list[str],
        setting("model", "A GGUF file, a folder, or hf:OWNER/REPO[/FILE]. May repeat.", metavar="M"),
    ]


@app.command()
@with_option_groups
def worker(
    invocation: typer.Context,
    redis: RedisUrl,
    engine: EngineOptionsForSeveral,
    checkpoints: CheckpointOptions,
    webhook: WebhookOptions,
    name: Annotated[
        list[str] | None, setting("name", "Another name for the first model. May repeat.")
    ] = None,
    idle_unload: Annotated[
        str | None, setting("idle-unload", "Free the memory after so long without work.", metavar="TIME")
    ] = None,
    swap_after: Annotated[
        str, setting("swap-after", "The least time before a busy model gives way to another.", metavar="TIME")
    ] = "60s",
    hours: Annotated[
        str | None,
        setting("hours", "Working hours, such as 'mon-fri 19:00-07:00, sat-sun'.", metavar="TIMES"),
    ] = None,
    timezone: Annotated[
        str | None,
        setting("timezone", "The time zone of --hours. By default this machine's.", metavar="ZONE"),
    ] = None,
    lease: Annotated[
        str, setting("lease", "How long others wait for this worker if it dies.", metavar="TIME")
    ] = "30s",
    stall_timeout: Annotated[
        str, setting("stall-timeout", "Restart an engine that is stuck for so long.", metavar="TIME")
    ] = "10m",
    metrics_port: Annotated[
        int | None,
        setting(
            "metrics-port", "The port for /metrics, /health and /ready. 0 takes a free one.", min=0, max=65535
        ),
    ] = None,
    metrics_host: Annotated[
        str, setting("metrics-host", "The address for metrics, which need no key.")
    ] = "127.0.0.1",
) -> None:
    """Serve batches from a shared Redis until stopped."""
    require_engine()
    from haloq.api.store.connection import Connection
    from haloq.monitoring.host import cgroup_memory, host_memory
    from haloq.worker.cli.listening import listen
    from haloq.worker.service.celery_worker.intake import TASKS_BYTES
    from haloq.worker.service.celery_worker.worker import run_worker
    from haloq.worker.service.dispatcher import Dispatcher
    from haloq.worker.service.exporter import worker_routes
    from haloq.worker.service.in_flight import LIVE_BYTES
    from haloq.worker.service.logs import start_logging
    from haloq.worker.service.settings import PROCESS_BYTES, WorkerSettings
    from haloq.worker.service.supervisor import Supervisor

    lease_seconds, stall_seconds = parse_duration(lease), parse_duration(stall_timeout)
    if min(lease_seconds, stall_seconds) < LEAST_SECONDS:
        raise HaloqError(f"--lease and --stall-timeout must be at least {LEAST_SECONDS:g} seconds")
    idle_unload_seconds = None if idle_unload is None else parse_duration(idle_unload)
    swap_seconds, working_hours = parse_duration(swap_after), _hours(hours, timezone)
    start_logging()
    connection = Connection(redis, retries=10)  # Redis may be starting too
    warn_about(connection)
    if sender := webhook.sender():
        sender.start(redis)
    held_bytes = min(memory.total_bytes for memory in (host_memory(), cgroup_memory()) if memory) // 256
    other_bytes = (
        PROCESS_BYTES + TASKS_BYTES + 2 * (held_bytes + LIVE_BYTES) + connection.local_growth_bytes()
    )
    connection.close()
    shared: dict[str, Any] = {"other_processes_bytes": other_bytes, "live_sequences": _LIVE_SEQUENCES}
    first, *others = (
        replace(model, engine=replace(checkpoints.applied_to(model.engine), **shared))
        for model in _served_models(invocation, engine, name or [])
    )
    settings = WorkerSettings(
        redis_url=redis,
        engine=first.engine,
        names=first.names,
        vision=first.vision,
        other_models=tuple(others),
        swap_seconds=swap_seconds,
        hours=working_hours,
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
    run_worker(dispatcher)


def _hours(hours: str | None, timezone: str | None) -> "Hours | None":
    from tzlocal import get_localzone_name

    from haloq.api.schedules.timetable import time_zone
    from haloq.worker.service.hours import Hours

    if timezone:
        time_zone(timezone)
    return Hours.parse(hours, time_zone(timezone or get_localzone_name() or "UTC")) if hours else None


def _served_models(
    invocation: typer.Context, options: EngineOptionsForSeveral, more_names: list[str]
) -> list["ServedModel"]:
    """`--name`, `--vision` and `--model-copy` are the first model's. A shared name is the earlier model's."""
    from haloq.worker.service.settings import ServedModel

    source = invocation.get_parameter_source("model")
    # The variable names one model, whose path may have spaces.
    models = [os.environ["HALOQ_MODEL"]] if source and source.name == "ENVIRONMENT" else options.model
    served: list[ServedModel] = []
    for model in models:
        taken = {name for earlier in served for name in earlier.names}
        names = [name for name in (*model_names(model), *([] if served else more_names)) if name not in taken]
        if not names:
            raise HaloqError(f"--model {model} is given twice")
        own: dict[str, Any] = vars(options) | {"model": model}
        if served:
            own |= {"vision": None, "model_copy": None}
        engine = EngineOptions(**own).settings()
        served.append(ServedModel(engine, tuple(dict.fromkeys(names)), _has_vision(engine)))
    return served


def _has_vision(settings: EngineSettings) -> bool:
    from haloq.worker.files.gguf import open_gguf
    from haloq.worker.files.layouts.vision import open_vision

    return bool(open_vision(open_gguf(settings.model, header_only=True), settings.vision, header_only=True))
