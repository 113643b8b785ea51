"""Batches and workers at one moment. Times are Unix seconds by Redis's clock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

BatchStatus = Literal["validating", "in_progress", "completed", "cancelled", "expired", "failed"]
ResultKind = Literal["output", "errors"]
WorkerState = Literal["loading", "idle", "working", "unloaded"]


@dataclass(frozen=True)
class Counts:
    succeeded: int = 0
    failed: int = 0
    cut_off: int = 0  # succeeded, but ended at the token limit
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    errors: dict[str, int] = field(default_factory=dict)  # failures by code, the commonest first
    flagged: int = 0  # succeeded, but should be looked at
    flags: dict[str, int] = field(default_factory=dict)  # of those, by code

    @classmethod
    def of_tally(cls, tally: Mapping[str, Any]) -> "Counts":
        def by_code(prefix: str) -> dict[str, int]:
            counts = {
                name.removeprefix(prefix): int(tally[name]) for name in tally if name.startswith(prefix)
            }
            ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
            return {code: count for code, count in ranked if count}

        numbers = {name: int(tally.get(name, 0)) for name, kind in cls.__annotations__.items() if kind is int}
        return cls(**numbers, errors=by_code("error:"), flags=by_code("flag:"))

    @property
    def done(self) -> int:
        return self.succeeded + self.failed


@dataclass(frozen=True)
class Worker:
    id: str
    names: list[str]
    state: WorkerState
    started_at: float  # by its own clock
    context: int | None = None  # unknown until the model has been loaded once
    vision: bool = False
    fingerprint: str | None = None
    backend: str | None = None
    requests: int = 0  # in hand
    problem: str | None = None  # why the engine is not running, if it should be
    counters: dict[str, Any] = field(default_factory=dict)  # the engine's, summed over its restarts


@dataclass(frozen=True)
class Queue:
    """The requests of a batch that wait for one model. The model is empty if any will do."""

    model: str
    with_images: bool  # these go to a worker with vision, if the model has one
    waiting: int
    oversize: int  # of those, the ones that were too long for a worker
    needed_context: int  # for the longest of these


@dataclass(frozen=True)
class Refusal:
    """Why a whole batch has the status `failed`."""

    code: str
    message: str
    line: int | None = None


@dataclass(frozen=True)
class Batch:
    id: str
    status: BatchStatus
    total: int
    sealed: bool  # false while lines may still be added
    retrying: bool  # true while a retry is still putting lines back
    running: int
    counts: Counts
    queues: list[Queue]
    priority: int
    metadata: dict[str, str]
    origin: dict[str, Any]  # what the way in needs to remember, such as an HTTP batch's input file
    refusal: Refusal | None
    discarded: list[ResultKind]
    created_at: float
    started_at: float | None
    finished_at: float | None
    deadline: float | None
    keep_seconds: int
    requests_per_second: float | None

    @property
    def finished(self) -> bool:
        return self.status not in ("validating", "in_progress")

    @property
    def unfinished(self) -> int:
        return self.total - self.counts.done

    @property
    def seconds_left(self) -> float | None:
        if self.finished or not self.sealed or not self.requests_per_second:
            return None
        if not self.running:
            return None  # no worker is at it, and perhaps none can be
        return self.unfinished / self.requests_per_second

    def obstacles(self, workers: Sequence[Worker]) -> list[str]:
        """Why waiting requests will not run on these workers."""
        found = []
        for queue in self.queues:
            able = [worker for worker in workers if not queue.model or queue.model in worker.names]
            able = [worker for worker in able if worker.vision and queue.with_images] or able
            model = f" for the model {queue.model!r}" if queue.model else ""
            images = " with images" if queue.with_images else ""
            largest = max((worker.context or queue.needed_context for worker in able), default=0)
            if not able:
                remedy = " with --name set to it" if queue.model else ""
                found.append(
                    f"no worker is running{model}: {queue.waiting:,}{images} wait. Start one{remedy}"
                )
            elif largest < queue.needed_context:
                found.append(
                    f"no worker{model} is large enough: {queue.oversize:,}{images} wait for a context of "
                    f"up to {queue.needed_context:,} tokens, and the largest is {largest:,}. "
                    "Start a larger one"
                )
        return found
