"""Fails the requests that no running worker has the context for, where nobody is there to start one."""

from haloq.api.store.batches import Batches
from haloq.api.store.leases import live_workers
from haloq.api.store.records import pack_result, unfinished_result
from haloq.api.store.routes import queue_name
from haloq.api.wire.results import Failure
from haloq.api.wire.status import Batch, able_workers

_PER_CALL = 64


def fail_oversize(batches: Batches, batch: Batch) -> None:
    connection = batches.connection
    for queue in filter(lambda queue: queue.oversize, batch.queues):
        contexts = [
            worker.context_for(queue.model) for worker in able_workers(live_workers(connection), queue)
        ]
        if not contexts or None in contexts:  # one that has yet to load may be large enough
            continue
        name, largest = queue_name(queue.model, queue.with_images), max(filter(None, contexts))
        while lines := _longer_than(batches, batch.id, name, largest):
            results = [unfinished_result(record, _failure(needed, largest)) for _, needed, record in lines]
            tallies = [
                {"request": line[0], "tally": each.tally()} for line, each in zip(lines, results, strict=True)
            ]
            connection.run(
                "fail_oversize", list(map(pack_result, results)), batch=batch.id, queue=name, lines=tallies
            )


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
        "Shorten it, lower --max-tokens, or start a worker with a larger --context"
    )
    return Failure("context_length_exceeded", message, "messages", 400)
