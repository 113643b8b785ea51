"""Which models the running workers serve."""

from collections.abc import Sequence
from typing import Any

from haloq.api.http.errors import CallError
from haloq.api.wire.status import Worker


def model_objects(workers: Sequence[Worker]) -> list[dict[str, Any]]:
    """`max_model_len` is vLLM's field."""
    objects = []
    for name in _names(workers):
        able = [worker for worker in workers if name in worker.names]
        since = int(min(worker.started_at for worker in able))
        context = max(worker.context_for(name) or 0 for worker in able) or None
        objects.append(
            {"id": name, "object": "model", "created": since, "owned_by": "haloq", "max_model_len": context}
        )
    return objects


def unknown_model(model: str, workers: Sequence[Worker]) -> CallError:
    known = ", ".join(_names(workers)) or "none, since no worker is running"
    message = f"no worker serves the model {model!r}. The models are: {known}"
    return CallError(404, message, "model_not_found", "model")


def require_worker(model: str, workers: Sequence[Worker]) -> None:
    """One that is loading its model will do. The model is empty if any will."""
    able = [worker for worker in workers if not model or model in worker.names]
    if not workers:
        raise CallError(503, "no worker is running: start one with `haloq worker`", "no_worker")
    if not able:
        raise unknown_model(model, workers)
    if all(reasons := [_why_not(worker) for worker in able]):
        raise CallError(503, f"no worker can answer now: {reasons[0]}", "no_worker")


def _why_not(worker: Worker) -> str | None:
    if worker.state in ("idle", "working"):
        return worker.note and f"{worker.id}: {worker.note}"
    if worker.state == "paused":
        return f"{worker.id}: {worker.note or 'paused'}"
    return worker.problem


def _names(workers: Sequence[Worker]) -> list[str]:
    return list(dict.fromkeys(name for worker in workers for name in worker.names))
