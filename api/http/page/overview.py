"""Workers, batches and schedules, as the page shows them."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import islice
from typing import Any

from haloq.api.http.page.jobs import Jobs
from haloq.api.schedules.store import Schedules
from haloq.api.store.batches import Batches
from haloq.api.store.leases import live_workers
from haloq.api.wire.errors import NewerFormatError, NotFoundError
from haloq.api.wire.status import Batch, Worker

Json = dict[str, Any]

_MOST_ACTIVE = 100
_OF_A_WORKER = (
    *("id", "host", "state", "model", "backend", "requests", "note", "problem"),
    *("prompt_tokens_per_second", "output_tokens_per_second", "memory_bytes", "headroom_bytes"),
)


def overview(batches: Batches, jobs: Jobs, count: int) -> Json:
    """With the `count` newest batches, and before them those that have not finished, however old."""
    workers = live_workers(batches.connection)
    newest = list(islice(batches.newest_first(), count + 1))
    shown = {batch.id: batch for batch in [*newest[:count], *islice(batches.active(), _MOST_ACTIVE)]}
    ordered = sorted(shown.values(), key=lambda batch: (batch.finished, -batch.created_at))
    used_bytes, limit_bytes = batches.connection.memory_bytes()
    return {
        "workers": [{name: getattr(worker, name) for name in _OF_A_WORKER} for worker in workers],
        "queue": {"used_bytes": used_bytes, "limit_bytes": limit_bytes},
        "batches": [batch_view(batch, workers, jobs) for batch in ordered],
        "has_older": len(newest) > count,
        "schedules": list(_schedules(Schedules(batches.connection))),
    }


def model_names(workers: Sequence[Worker]) -> list[str]:
    return list(dict.fromkeys(name for worker in workers for name in worker.models or worker.names[:1]))


def batch_view(batch: Batch, workers: Sequence[Worker], jobs: Jobs) -> Json:
    page, feed = batch.origin.get("page", {}), jobs.feed_of(batch.id)
    total = max(batch.total, page.get("requests", 0))
    notes = batch.notes(workers, is_being_fed=bool(page))
    is_stuck = bool(feed and feed.problem and not batch.sealed and not batch.finished)
    if feed and (reason := f"{feed.problem}. Retry reads on from there" if is_stuck else feed.waits):
        notes.append(reason)
    if batch.finished and total > batch.total:
        notes.append(f"it ended before all was read, so {total - batch.total:,} requests are not listed")
    if batch.moved_to:
        notes.append(f"its results outgrew Redis, and were moved to {batch.moved_to}")
    notes += [f"its {kind} file was deleted, with those results" for kind in batch.discarded]
    has_job, seconds_left = bool(page) and jobs.has(batch), batch.seconds_left
    if page and not batch.sealed and batch.running and batch.requests_per_second:
        seconds_left = (total - batch.counts.done) / batch.requests_per_second
    has_failures = batch.finished and total > batch.counts.succeeded
    return {
        "id": batch.id,
        "title": batch.label or batch.source or batch.id,
        "source": batch.source,
        "status": batch.status,
        "finished": batch.finished,
        "total": total,
        "running": batch.running,
        "counts": asdict(batch.counts),
        "prefill": batch.prefill and asdict(batch.prefill),
        "requests_per_second": batch.requests_per_second,
        "seconds_left": seconds_left,
        "created_at": batch.created_at,
        "notes": notes,
        "warnings": page.get("warnings", []),
        "is_sample": page.get("is_sample", False),
        "has_job": has_job,
        "can_retry": is_stuck or (has_failures and (batch.sealed or has_job)),
    }


def _schedules(schedules: Schedules) -> Iterator[Json]:
    for name in schedules.names():
        try:
            state = schedules.state(name)
        except NotFoundError:
            continue  # removed just now
        except NewerFormatError as error:
            yield {"name": name, "notes": [str(error)]}
            continue
        schedule, last = state.schedule, next((firing.outcome for firing in state.finished), None)
        notes = [f"held up: {state.problem}"] if state.problem else []
        notes += [] if schedules.has_scheduler(schedule) else ["no scheduler is running for it"]
        yield {
            "name": name,
            "source": ", ".join(schedule.recipe.places),
            "times": f"{schedule.timetable.cron} ({schedule.timetable.timezone})",
            "next_due": state.next_due,
            "is_running": bool(state.unfinished),
            "last": last and {"text": str(last), "batch_id": last.batch_id},
            "notes": notes,
        }
