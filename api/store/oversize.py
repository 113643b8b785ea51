"""Fails the requests that no running worker can take, where nobody is there to start one."""

from collections.abc import Callable, Iterator
from functools import partial

from haloq.api.store.batches import Batches
from haloq.api.store.leases import live_workers
from haloq.api.store.records import pack_result, unfinished_result
from haloq.api.store.routes import queue_name
from haloq.api.wire.results import Failure
from haloq.api.wire.status import Batch, able_workers

GRACE_SECONDS = 20.0  # a larger worker may be restarting
_PER_CALL = 64


def give_up_on_oversize(batches: Batches, batch: Batch) -> None:
    """For whoever waits for the batch, and calls this often. A larger worker has until all else is done."""
    if batch.store_problem or not any(queue.oversize for queue in batch.queues):
        return
    is_idle = not batch.running and all(queue.waiting == queue.oversize for queue in batch.queues)
    is_stuck = is_idle and any(_too_long(batches, batch))
    if float(batches.connection.run("stuck", batch=batch.id, is_stuck=is_stuck)) > GRACE_SECONDS:
        fail_oversize(batches, batch)


def fail_oversize(batches: Batches, batch: Batch) -> None:
    for name, largest in _too_long(batches, batch):
        _fail(batches, batch.id, f"oversize:{name}", largest, partial(_too_long_failure, largest))


def fail_unserved(batches: Batches, batch: Batch) -> None:
    """Those that name a model which no worker has. With no worker at all, no name is to blame."""
    workers = live_workers(batches.connection)
    for queue in batch.queues:
        if workers and not able_workers(workers, queue):
            name = queue_name(queue.model, queue.with_images)
            for part in (f"pending:{name}", f"oversize:{name}"):
                _fail(batches, batch.id, part, -1, partial(_unserved_failure, queue.model))


def _too_long(batches: Batches, batch: Batch) -> Iterator[tuple[str, int]]:
    """The queues that hold such requests, each with the largest context of its workers."""
    for queue in filter(lambda queue: queue.oversize, batch.queues):
        workers = able_workers(live_workers(batches.connection), queue)
        contexts = [worker.context_for(queue.model) for worker in workers]
        # One that has yet to load may be large enough.
        if (
            contexts
            and None not in contexts
            and (largest := max(filter(None, contexts))) < queue.needed_context
        ):
            yield queue_name(queue.model, queue.with_images), largest


def _fail(batches: Batches, batch_id: str, part: str, above: int, failure: Callable[[int], Failure]) -> None:
    """The lines of a sorted set whose score is over `above`. `failure` is given that score."""
    while lines := _waiting(batches, batch_id, part, above):
        results = [unfinished_result(record, failure(score)) for _, score, record in lines]
        tallies = [
            {"request": line[0], "tally": each.tally()} for line, each in zip(lines, results, strict=True)
        ]
        batches.connection.run(
            "fail_waiting", list(map(pack_result, results)), batch=batch_id, part=part, lines=tallies
        )


def _waiting(batches: Batches, batch_id: str, part: str, above: int) -> list[tuple[str, int, bytes]]:
    """Positions, each with its score and its record."""
    key = f"haloq:batch:{batch_id}"
    with batches.connection.commands() as redis:
        found = redis.zrangebyscore(f"{key}:{part}", f"({above}", "+inf", 0, _PER_CALL, withscores=True)
        records = redis.hmget(f"{key}:requests", [position for position, _ in found]) if found else []
    return [
        (at.decode(), int(score), record)
        for (at, score), record in zip(found, records, strict=True)
        if record
    ]


def _too_long_failure(largest: int, needed: int) -> Failure:
    message = (
        f"it needs a context of {needed:,} tokens, and the largest worker has {largest:,}. "
        "Shorten it, lower --max-tokens, or start a worker with a larger --context, and try again"
    )
    return Failure("context_length_exceeded", message, "messages", 400)


def _unserved_failure(model: str, _: int) -> Failure:
    message = f"no running worker serves the model {model!r}. Correct it, or start a worker with that --name"
    return Failure("model_not_found", message, "model", 400)
