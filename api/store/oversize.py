"""Fails the requests that no running worker has the context for, where nobody is there to start one."""

from collections.abc import Iterator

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
    connection = batches.connection
    for name, largest in _too_long(batches, batch):
        while lines := _longer_than(batches, batch.id, name, largest):
            results = [unfinished_result(record, _failure(needed, largest)) for _, needed, record in lines]
            tallies = [
                {"request": line[0], "tally": each.tally()} for line, each in zip(lines, results, strict=True)
            ]
            connection.run(
                "fail_oversize", list(map(pack_result, results)), batch=batch.id, queue=name, lines=tallies
            )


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


def _longer_than(batches: Batches, batch_id: str, queue: str, context: int) -> list[tuple[str, int, bytes]]:
    """Positions, with the context that each needs and its record."""
    key = f"haloq:batch:{batch_id}"
    with batches.connection.commands() as redis:
        found = redis.zrangebyscore(
            f"{key}:oversize:{queue}", f"({context}", "+inf", 0, _PER_CALL, withscores=True
        )
        records = redis.hmget(f"{key}:requests", [position for position, _ in found]) if found else []
    return [
        (at.decode(), int(needed), record)
        for (at, needed), record in zip(found, records, strict=True)
        if record
    ]


def _failure(needed: int, largest: int) -> Failure:
    message = (
        f"it needs a context of {needed:,} tokens, and the largest worker has {largest:,}. "
        "Shorten it, lower --max-tokens, or start a worker with a larger --context, and try again"
    )
    return Failure("context_length_exceeded", message, "messages", 400)
