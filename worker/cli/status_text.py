"""What `haloq status` prints."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from itertools import islice
from typing import Any

from haloq.api.store.batches import Batches
from haloq.api.store.leases import live_workers
from haloq.api.wire.status import Batch, Worker
from haloq.worker.cli.progress import prefill_text, summary
from haloq.worker.cli.terminal import printable
from haloq.worker.units import format_duration, format_size

LISTED_BATCHES = 20
# The public ones, which are the same in Python and in JSON.
_BATCH_FIELDS = (
    *("id", "status", "finished", "total", "running", "counts", "priority", "metadata"),
    *("created_at", "started_at", "finished_at", "requests_per_second", "seconds_left", "label", "source"),
)
_WORKER_FIELDS = (
    *("id", "names", "state", "context", "vision", "fingerprint", "requests", "problem"),
    *("host", "model", "note", "prompt_tokens_per_second", "output_tokens_per_second", "headroom_bytes"),
)


def print_status(store: Batches, batch_id: str | None, as_json: bool) -> None:
    workers = live_workers(store.connection)
    batches = [store.status(batch_id)] if batch_id else list(islice(store.newest_first(), LISTED_BATCHES))
    if as_json:
        documents = [_document(batch, workers) for batch in batches]
        subject = documents[0] if batch_id else {"batches": documents}
        print(json.dumps(subject | {"workers": [_fields(worker, _WORKER_FIELDS) for worker in workers]}))
        return
    lines = [line for batch in batches for line in _batch_lines(batch, workers, detailed=bool(batch_id))]
    lines = (lines or ["no batches"]) + [_worker_line(worker) for worker in workers]
    if not workers:
        lines.append("workers cannot report to Redis now" if store.connection.refusal() else "no workers")
    lines += [f"warning: {warning}" for warning in store.connection.warnings()]
    print(printable("\n".join(lines)))


def _document(batch: Batch, workers: Sequence[Worker]) -> dict[str, Any]:
    return _fields(batch, _BATCH_FIELDS) | {
        "counts": asdict(batch.counts),
        "prefill": batch.prefill and asdict(batch.prefill),
        "obstacles": batch.obstacles(workers),
    }


def _fields(subject: Batch | Worker, names: Sequence[str]) -> dict[str, Any]:
    return {name: getattr(subject, name) for name in names}


def _batch_lines(batch: Batch, workers: Sequence[Worker], detailed: bool) -> list[str]:
    parts = [f"{batch.counts.done:,}/{batch.total:,} requests"]
    if batch.counts.failed:
        parts.append(f"{batch.counts.failed:,} failed")
    if not batch.finished:
        parts.append(f"{batch.running:,} with workers")
    if batch.prefill:
        parts.append(prefill_text(batch.prefill))
    if batch.requests_per_second:
        parts.append(f"{batch.requests_per_second * 3600:,.0f} an hour")
    if batch.seconds_left is not None:
        parts.append(f"{format_duration(batch.seconds_left)} left")
    if batch.priority:
        parts.append(f"priority {batch.priority}")
    notes = batch.notes(workers)
    if detailed:
        notes += summary(batch.counts, batch.total, {})
        if batch.finished_at:
            notes.append(f"kept until {_moment(batch.finished_at + batch.keep_seconds)}")
    heading = f"{batch.id}  {_moment(batch.created_at)}  {batch.status}  {', '.join(parts)}"
    origin = [
        *([repr(batch.label)] if batch.label else []),
        *([f"from {batch.source}"] if batch.source else []),
    ]
    notes = [", ".join(origin).replace("\n", " "), *notes] if origin else notes
    return [heading, *(f"  {note}" for note in notes)]


def _worker_line(worker: Worker) -> str:
    parts = [worker.state, f"{worker.requests:,} requests"]
    if worker.context:
        parts.append(f"context {worker.context:,}")
    if worker.vision:
        parts.append("vision")
    if worker.state == "working":
        rates = worker.prompt_tokens_per_second, worker.output_tokens_per_second
        parts.append(f"{rates[0]:,.0f} prompt and {rates[1]:,.1f} output tokens/s")
    if worker.headroom_bytes is not None:
        parts.append(f"{format_size(worker.headroom_bytes)} free")
    if len(worker.models) > 1 and worker.has_model:
        parts.append(f"now on {worker.model}")
    parts.append(f"serves {' | '.join(worker.names)}")
    return "\n  ".join(filter(None, [f"worker {worker.id}  {', '.join(parts)}", worker.note, worker.problem]))


def _moment(unix_seconds: float) -> str:
    return datetime.fromtimestamp(unix_seconds).strftime("%Y-%m-%d %H:%M")
