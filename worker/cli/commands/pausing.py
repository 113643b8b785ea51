"""`haloq pause` and `haloq resume`. They work in a client-only install."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from haloq.api.wire.errors import HaloqError
from haloq.worker.cli.service_options import RedisUrl
from haloq.worker.cli.terminal import say
from haloq.worker.units import parse_duration

if TYPE_CHECKING:
    from haloq.api.client import Client
    from haloq.api.wire.status import Worker

_PAUSE_SECONDS, _RESUME_SECONDS = 90.0, 3.0  # for the workers to show that they have heard

app = typer.Typer()

Target = Annotated[
    str | None, typer.Argument(metavar="WORKER", help="A worker's id or its host. Without it, all of them.")
]


@app.command()
def pause(
    redis: RedisUrl,
    worker: Target = None,
    duration: Annotated[
        str | None, typer.Option("--for", metavar="TIME", help="Resume after so long.")
    ] = None,
) -> None:
    """Have workers save their work and free their memory. It returns when they have."""
    from haloq.api.client import Client

    client = Client(redis)
    client.pause(worker, seconds=None if duration is None else parse_duration(duration))
    workers = _when_all(client, worker, lambda each: each.state == "paused", _PAUSE_SECONDS)
    if late := [each.id for each in workers if each.state != "paused"]:
        raise HaloqError(f"the pause stands, but these still have their model loaded: {', '.join(late)}")
    say(
        "\n".join(f"{each.id}: {each.note}" for each in workers)
        or "no worker is running: one would start paused"
    )


@app.command()
def resume(redis: RedisUrl, worker: Target = None) -> None:
    """End a pause. Working hours still hold."""
    from haloq.api.client import Client

    client = Client(redis)
    client.resume(worker)
    workers = _when_all(client, worker, lambda each: each.state != "paused", _RESUME_SECONDS)
    say("\n".join(f"{each.id}: {each.note or each.state}" for each in workers) or "no worker is running")


def _when_all(
    client: "Client", target: str | None, condition: Callable[["Worker"], bool], seconds: float
) -> list["Worker"]:
    deadline = time.monotonic() + seconds
    while True:
        workers = [each for each in client.workers() if target in (None, each.id, each.host)]
        if all(map(condition, workers)) or time.monotonic() > deadline:
            return workers
        time.sleep(0.1)
