"""Puts a whole source on a shared Redis, for every way in."""

from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

from haloq.api.sources.feeding import Feeder, Window
from haloq.api.sources.recipe import layout_of
from haloq.api.store.batches import Batches
from haloq.api.wire.bodies import parse_body
from haloq.api.wire.errors import FileChangedError, HaloqError, RequestError, StoreError, StoreFullError
from haloq.api.wire.results import Failure, Result
from haloq.api.wire.source import BadLine, Request, Source
from haloq.api.wire.status import Batch


def create_batch(batches: Batches, source: Source, key: str | None = None, **options: Any) -> Batch:
    """The batch for a source, as yet without its lines. `options` are those of `Batches.create`."""
    identity = source.identity()
    origin = {"source": identity, "layout": asdict(layout_of(source))}
    batch = batches.status(batches.create(key, origin=origin, **options))
    if batch.origin.get("source") != identity:
        raise HaloqError(f"the key {key!r} belongs to {batch.id}, which has other requests")
    return batch


def feed_batch(
    batches: Batches,
    batch_id: str,
    source: Source,
    window: Window | None = None,
    known: Callable[[Request], Result | None] | None = None,
) -> None:
    """With a window, the source may be larger than Redis, and outages are waited out."""
    while True:
        try:
            batch = batches.status(batch_id)
            if not (batch.sealed or batch.finished):
                submit_items(batches, batch_id, source, window, known)
            return
        except HaloqError as error:
            if not isinstance(error, StoreError) or isinstance(error, StoreFullError):
                if batches.status(batch_id).status == "validating":
                    batches.delete(batch_id)  # refused as a whole, so it must not keep its room
                elif isinstance(error, FileChangedError):
                    batches.stop(batch_id, "cancelled")  # the rest of its lines no longer exists
                raise
            if window is None:
                raise
            window.note(f"{error}. Still waiting")
        window.pause()


def submit_items(
    batches: Batches,
    batch_id: str,
    items: Iterable[Request | BadLine],
    window: Window | None = None,
    known: Callable[[Request], Result | None] | None = None,
) -> None:
    """May be repeated after an interruption. A line that no model could accept fails here, at once.

    `known` gives the answer to a request that need not run again.
    """
    feeder = Feeder(batches, batch_id, window)
    for item in items:
        answer = known(item) if known and isinstance(item, Request) else None
        feeder.add(answer or _checked(item))
    feeder.seal()


def _checked(item: Request | BadLine) -> Request | Result:
    if isinstance(item, BadLine):
        return Result.of_bad_line(item)
    try:
        parse_body(item.url, item.body)
    except RequestError as error:
        return Result.of(item, failure=Failure.refusal(error))
    return item
