"""Batches and workers at one moment. Times are Unix seconds by Redis's clock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

BatchStatus = Literal["validating", "in_progress", "completed", "cancelled", "expired", "failed"]
ResultKind = Literal["output", "errors"]
WorkerState = Literal["loading", "idle", "working", "unloaded", "paused"]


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
    names: list[str]  # of all its models
    state: WorkerState
    started_at: float  # by its own clock
    context: int | None = None  # unknown until the model has been loaded once
    vision: bool = False
    fingerprint: str | None = None
    backend: str | None = None
    requests: int = 0  # in hand
    problem: str | None = None  # why the engine is not running, if it should be
    counters: dict[str, Any] = field(default_factory=dict)  # the engine's, summed over its restarts
    host: str = ""
    model: str | None = None  # the one that is loaded, or was last. `context` and `vision` are its own
    models: dict[str, list[str]] = field(default_factory=dict)  # the names of each, by its first
    contexts: dict[str, int] = field(default_factory=dict)  # of those that it has had loaded
    batches: list[str] = field(default_factory=list)  # those of the requests in hand
    note: str | None = None  # why it takes no work although nothing has failed, such as a pause
    prompt_tokens_per_second: float = 0.0  # of the last 20 seconds
    output_tokens_per_second: float = 0.0
    memory_bytes: int | None = None  # the nearer of its machine's and its container's limit
    headroom_bytes: int | None = None  # what is left under that limit

    @property
    def has_model(self) -> bool:
        return self.state not in ("unloaded", "paused")

    def model_called(self, name: str) -> str | None:
        """Requests that give no name go to the first."""
        return next((model for model, names in self.models.items() if not name or name in names), None)

    def context_for(self, name: str) -> int | None:
        return self.contexts.get(self.model_called(name) or "") if self.models else self.context

    def delay_for(self, name: str) -> str | None:
        """Why it does not begin on requests that give this name."""
        is_current = self.model_called(name) == self.model
        if not (self.note or self.problem or is_current) and self.has_model:
            return f"it has {self.model!r} loaded, and swaps when that has had its turn"
        if self.problem and (self.state == "loading" or not is_current):
            return self.note or self.problem
        return self.note


@dataclass(frozen=True)
class Prefill:
    """The prompts of a batch that workers are still reading."""

    prompts: int
    tokens: int
    tokens_done: int
    seconds_left: float | None  # unknown until a worker has read some

    @classmethod
    def of_workers(cls, each: Sequence["Prefill"]) -> "Prefill | None":
        if not each:
            return None
        return cls(
            sum(one.prompts for one in each),
            sum(one.tokens for one in each),
            sum(one.tokens_done for one in each),
            max(one.seconds_left or 0 for one in each) or None,
        )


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
    label: str | None = None
    source: str | None = None  # the file, folder, upload, schedule or task that it came from
    prefill: Prefill | None = None
    store_problem: str | None = None  # why Redis takes no writes
    moved_to: str | None = None  # the file that took its results when they outgrew Redis
    retried_at: float | None = None

    @property
    def finished(self) -> bool:
        return self.status not in ("validating", "in_progress")

    @property
    def unfinished(self) -> int:
        return self.total - self.counts.done

    @property
    def seconds_left(self) -> float | None:
        if self.finished or not self.sealed or not self.running or self.store_problem:
            return None  # no worker is at it, and perhaps none can be
        prefill, waiting = self.prefill, self.unfinished - self.running
        reading_seconds = (prefill and prefill.seconds_left) or 0
        if rate := self.requests_per_second:
            return max(self.unfinished / rate, reading_seconds + waiting / rate)
        if not (prefill and reading_seconds):
            return None
        # With no result to go by, the waiting prompts are taken to be like those in hand.
        waiting_tokens = waiting * prefill.tokens / prefill.prompts
        return reading_seconds * (1 + waiting_tokens / (prefill.tokens - prefill.tokens_done))

    def obstacles(self, workers: Sequence[Worker]) -> list[str]:
        """Why its requests do not run now, unless they only wait for their turn in the queue."""
        if self.store_problem and not self.finished:
            return [f"{self.store_problem}. Workers can neither take requests nor store results until then"]
        found = self._missing_workers(workers)
        if self.running and not self.queues:
            holders = [worker for worker in workers if self.id in worker.batches]
            found += [f"worker {worker.id}: {worker.note}" for worker in holders if worker.note]
            found += [] if workers else [f"no worker is running: {self.running:,} were with one that is gone"]
        for queue in self.queues:
            delays = {worker.id: worker.delay_for(queue.model) for worker in able_workers(workers, queue)}
            if all(delays.values()):
                found += [f"worker {name}: {delay}" for name, delay in delays.items()]
        return list(dict.fromkeys(found))

    def notes(self, workers: Sequence[Worker], is_being_fed: bool = False) -> list[str]:
        """The obstacles, and every other reason why it has not finished or has failed."""
        if self.finished:
            return [self.refusal.message] if self.refusal else []
        found = self.obstacles(workers)
        able = [worker for queue in self.queues for worker in able_workers(workers, queue)]
        if able and not (found or self.running) and all(set(worker.batches) - {self.id} for worker in able):
            found.append("it waits for its turn, as its workers have their hands full of other batches")
        if not self.sealed and not is_being_fed:
            found.append("its lines are still being submitted. If `submit` was interrupted, run it again")
        if self.retrying:
            found.append("its lines are being queued again. If `retry` was interrupted, run it again")
        return found

    def is_blocked(self, workers: Sequence[Worker]) -> bool:
        """Whether it needs a worker that does not exist."""
        return bool(self._missing_workers(workers))

    def _missing_workers(self, workers: Sequence[Worker]) -> list[str]:
        found = []
        for queue in self.queues:
            able = able_workers(workers, queue)
            model = f" for the model {queue.model!r}" if queue.model else ""
            images = " with images" if queue.with_images else ""
            largest = max(
                (worker.context_for(queue.model) or queue.needed_context for worker in able), default=0
            )
            if not able:
                remedy = " with --name set to it" if queue.model else ""
                verb = "waits" if queue.waiting == 1 else "wait"
                found.append(
                    f"no worker is running{model}: {queue.waiting:,}{images} {verb}. Start one{remedy}"
                )
            elif largest < queue.needed_context:
                found.append(
                    f"no worker{model} is large enough: {queue.oversize:,}{images} wait for a context of "
                    f"up to {queue.needed_context:,} tokens, and the largest is {largest:,}. "
                    "Start a larger one"
                )
        return found


def able_workers(workers: Sequence[Worker], queue: Queue) -> list[Worker]:
    able = [worker for worker in workers if not queue.model or queue.model in worker.names]
    return [worker for worker in able if worker.vision and queue.with_images] or able
