"""OpenAI's shapes for files, batches and lists."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, TypeVar

from haloq.api.store.files import File
from haloq.api.wire.status import Batch, ResultKind, Worker

Item = TypeVar("Item")


def page(items: Iterable[Item], limit: int, render: Callable[[Item], dict[str, Any]]) -> dict[str, Any]:
    found = list(islice(items, limit + 1))
    data = [render(item) for item in found[:limit]]
    ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
    return {"object": "list", "data": data, **ends, "has_more": len(found) > limit}


def file_object(file: File) -> dict[str, Any]:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size_bytes,
        "created_at": int(file.created_at),
        "expires_at": int(file.expires_at),
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }


def result_file_id(batch: Batch, kind: ResultKind) -> str | None:
    """A finished batch's results show as two files, which are written as they are read."""
    lines = batch.counts.succeeded if kind == "output" else batch.total - batch.counts.succeeded
    return f"file-{batch.id.removeprefix('batch_')}-{kind}" if batch.finished and lines else None


def batch_object(batch: Batch, workers: Sequence[Worker]) -> dict[str, Any]:
    counts, refusal = batch.counts, batch.refusal
    ended_at = _whole(batch.finished_at)
    has_started = batch.status not in ("validating", "failed")
    return {
        "id": batch.id,
        "object": "batch",
        # A batch that came another way has neither of the first two.
        "endpoint": batch.origin.get("endpoint", "/v1/chat/completions"),
        "input_file_id": batch.origin.get("input_file_id", ""),
        "completion_window": batch.origin.get("completion_window", "24h"),
        "status": batch.status,
        "output_file_id": result_file_id(batch, "output"),
        "error_file_id": result_file_id(batch, "errors"),
        "errors": refusal and {"object": "list", "data": [vars(refusal) | {"param": None}]},
        "obstacles": batch.obstacles(workers) if batch.status == "in_progress" else [],  # ours
        "metadata": batch.metadata or None,
        "request_counts": {
            "total": batch.total,
            "completed": counts.succeeded,
            "failed": counts.failed + (batch.unfinished if batch.finished else 0),
        },
        "usage": {
            "input_tokens": counts.prompt_tokens,
            "output_tokens": counts.completion_tokens,
            "total_tokens": counts.prompt_tokens + counts.completion_tokens,
            "input_tokens_details": {"cached_tokens": counts.cached_tokens},
            "output_tokens_details": {"reasoning_tokens": counts.reasoning_tokens},
        },
        "created_at": int(batch.created_at),
        "in_progress_at": int(batch.started_at or batch.created_at) if has_started else None,
        "expires_at": _whole(batch.deadline),
        "finalizing_at": ended_at if batch.status == "completed" else None,
        "cancelling_at": ended_at if batch.status == "cancelled" else None,
        **{
            f"{status}_at": ended_at if batch.status == status else None
            for status in ("completed", "failed", "expired", "cancelled")
        },
    }


def _whole(seconds: float | None) -> int | None:
    return None if seconds is None else int(seconds)
