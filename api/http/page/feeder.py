"""The process that makes one job into a batch, and feeds it through the window.

It takes an `Order` on its first line of input, and writes a line of JSON for each thing that it has to tell.
"""

import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from haloq.api.http.keeper import take_results
from haloq.api.http.page.job import Job
from haloq.api.http.uploads import Uploads
from haloq.api.sources.feeding import BatchEndedError, Window
from haloq.api.sources.subjects import QuestionSource
from haloq.api.sources.submission import feed_batch
from haloq.api.store.batches import Batches
from haloq.api.store.connection import Connection
from haloq.api.store.samples import Sample
from haloq.api.wire.errors import HaloqError, NotFoundError, StoreFullError
from haloq.api.wire.results import Result
from haloq.api.wire.source import Request

SOURCE_NAME = "web page"
_SAMPLE_PRIORITY = 10  # someone is waiting for it
_MOST_WARNINGS = 10
_PAUSE_SECONDS = 1.0
_IN_THE_PAGES_WORDS = {"--header-row": "the header row", "--sheet": "a sheet"}


class Order(BaseModel):
    redis_url: str
    folder: Path
    keep_seconds: int
    job: Job
    spool_folder: Path | None = None
    batch_id: str | None = None  # of one that an earlier feeder left incomplete
    earlier_id: str | None = None  # of a batch of the same job, whose answers need not be run again

    def worded(self, message: str) -> str:
        for words in (
            (str(self.folder / self.job.files[0].id), self.job.files[0].name),
            *_IN_THE_PAGES_WORDS.items(),
        ):
            message = message.replace(*words)
        return message


class _Warnings(logging.Handler):
    """Readers of tables log what they doubt or leave out."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def _tell(**news: Any) -> None:
    print(json.dumps(news), flush=True)


def _create(batches: Batches, order: Order, source: QuestionSource[Any], warnings: _Warnings) -> str:
    job, requests = order.job, source.measure().requests
    if not requests:
        raise HaloqError(f"{job.files[0].name} has no rows under its header")
    told = [*dict.fromkeys(map(order.worded, warnings.messages)), *job.warnings()][:_MOST_WARNINGS]
    page = {"requests": requests, "is_sample": job.is_sample, "warnings": told}
    return batches.create(
        priority=_SAMPLE_PRIORITY if job.is_sample else 0,
        keep_seconds=order.keep_seconds,
        origin={"layout": asdict(source.layout()), "page": page},
        label=job.title,
        source_name=SOURCE_NAME,
    )


def _feed(order: Order) -> None:
    logging.getLogger("haloq").addHandler(warnings := _Warnings())
    batches = Batches(Connection(order.redis_url), order.spool_folder)
    source = order.job.open(Uploads(order.folder))
    batch_id = order.batch_id or _create(batches, order, source, warnings)
    _tell(batch_id=batch_id)
    sample = Sample(batches, f"{SOURCE_NAME} {order.job.files[0].id}")
    sample.load()
    if order.job.is_sample:
        sample.save(batch_id, source)
    window = Window(
        lambda: time.sleep(_PAUSE_SECONDS),
        note=lambda reason: _tell(waits=reason),
        take_results=lambda: take_results(batches, batch_id),
    )
    known = _answers_of(batches, order.earlier_id) if order.earlier_id else sample.answer
    with suppress(BatchEndedError, NotFoundError):
        feed_batch(batches, batch_id, source, window, known)


def _answers_of(batches: Batches, batch_id: str) -> Callable[[Request], Result | None]:
    batch = batches.status(batch_id)
    results = batches.results_at(batch, range(batch.total))
    positions = {result.custom_id: position for position, result in results if result.body}

    def answer(request: Request) -> Result | None:
        wanted = [positions[request.custom_id]] if request.custom_id in positions else []
        return next((result for _, result in batches.results_at(batch, wanted) if result.body), None)

    return answer


def _end_with_the_server() -> None:
    while os.read(0, 1):
        pass
    os.killpg(os.getpid(), signal.SIGKILL)  # with its reader of documents


def main() -> None:
    order = Order.model_validate_json(sys.stdin.readline())
    threading.Thread(target=_end_with_the_server, daemon=True).start()
    try:
        _feed(order)
    except StoreFullError:
        _tell(problem="Redis has no room for more: delete old batches, or give it more memory")
    except HaloqError as error:
        _tell(problem=order.worded(str(error)))


if __name__ == "__main__":
    main()
