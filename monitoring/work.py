"""The metrics and the health of one worker. Its loop hands in values, so a scrape never asks the engine."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import get_args

from prometheus_client import Histogram
from prometheus_client.registry import Collector

from haloq.api.wire.flags import MEANINGS
from haloq.api.wire.results import Result
from haloq.api.wire.status import Worker, WorkerState
from haloq.monitoring.families import Metrics, counter, gauge

_MINUTE, _HOUR = 60, 3600
_BUCKETS_SECONDS = (
    *(0.3, 1, 3, 10, 30),
    *(minutes * _MINUTE for minutes in (1, 2, 5, 10, 20, 40)),
    *(hours * _HOUR for hours in (1, 2, 4, 8, 16, 24, 48, 96, 168)),
)
_OUTCOMES = ("succeeded", "cut_off", "refused", "failed")
# The engine reports between row tiles, however long the prompt is, and also when it is idle.
_LONGEST_SILENCE_SECONDS = 60.0

# The engine's `Counters`: the field, its metric, and what it means.
_TOTALS = {
    "decode_tokens": ("haloq_decode_tokens_total", "Tokens written."),
    "prefill_tokens": ("haloq_prefill_tokens_total", "Prompt tokens computed."),
    "cached_tokens": ("haloq_cached_tokens_total", "Prompt tokens that needed no computing."),
    "images": ("haloq_images_total", "Images encoded."),
    "decode_seconds": ("haloq_decode_seconds_total", "Time spent in decode steps."),
    "prefill_seconds": ("haloq_prefill_seconds_total", "Time spent in sweeps over prompts."),
    "decode_steps": ("haloq_decode_steps_total", "Decode steps."),
    "sweeps": ("haloq_prefill_sweeps_total", "Sweeps over prompts."),
    "admission_waits": ("haloq_admission_waits_total", "Times that a request had to wait for memory."),
    "expert_hits": ("haloq_expert_hits_total", "Uses of an expert that was in memory."),
    "expert_host_hits": ("haloq_expert_host_hits_total", "Hits that a discrete GPU had to fetch from RAM."),
    "expert_transfer_bytes": (
        "haloq_expert_transfer_bytes_total",
        "Experts copied between RAM and that GPU.",
    ),
    "expert_misses": ("haloq_expert_misses_total", "Uses of an expert that had to be read."),
    "expert_read_bytes": ("haloq_expert_read_bytes_total", "Experts read from disk."),
    "read_stall_seconds": ("haloq_read_stall_seconds_total", "Time in which computing waited for the disk."),
    "engram_reads": ("haloq_engram_reads_total", "Engram rows read from disk."),
    "engram_read_bytes": ("haloq_engram_read_bytes_total", "The size of those reads."),
    "engine_restarts": ("haloq_engine_restarts_total", "Engines that crashed or stalled, and were replaced."),
}
_LEVELS = {
    "running_sequences": ("haloq_running_sequences", "Sequences that share the engine's steps."),
    "waiting_jobs": ("haloq_waiting_requests", "Requests that wait in the engine to be admitted."),
    "expert_slots": ("haloq_expert_slots", "Experts that the cache can hold now."),
    "host_expert_slots": ("haloq_host_expert_slots", "The same for the RAM beside a discrete GPU."),
}


@dataclass(frozen=True)
class Vitals:
    """A worker at one turn of its loop. Times are `time.monotonic()`."""

    worker: Worker
    engine_pid: int | None
    engine_heard_at: float
    taken_at: float = field(default_factory=time.monotonic)


def outcome_of(result: Result) -> str:
    if result.failure:
        return "failed" if (result.failure.status_code or 0) >= 500 else "refused"
    return "cut_off" if result.cut_off else "succeeded"


class WorkMetrics(Collector):
    def __init__(self, vitals: Vitals, stall_seconds: float) -> None:
        """The supervisor ends an engine that is silent for `stall_seconds`."""
        self.vitals = vitals
        self._stall_seconds = stall_seconds
        self._outcomes = Counter(dict.fromkeys(_OUTCOMES, 0))
        self._flags = Counter(dict.fromkeys(MEANINGS, 0))
        self._wait = _histogram("haloq_request_wait_seconds", "From a batch's submission to the lease.")
        self._duration = _histogram("haloq_request_duration_seconds", "From the lease to the stored result.")

    def count(self, result: Result, wait_seconds: float, duration_seconds: float) -> None:
        self._outcomes[outcome_of(result)] += 1
        self._flags.update({flag.code for flag in result.flags})
        self._wait.observe(max(wait_seconds, 0))  # it spans two machines' clocks
        self._duration.observe(duration_seconds)

    def why_unhealthy(self) -> str | None:
        vitals, now = self.vitals, time.monotonic()
        if (seconds := now - vitals.taken_at) > _LONGEST_SILENCE_SECONDS:
            return f"the worker's loop has stood still for {seconds:.0f} seconds"
        if vitals.worker.problem:
            return vitals.worker.problem
        # A stall shows here before the engine is ended for it. Parts of a load are silent.
        patience_seconds = min(self._stall_seconds / 2, _LONGEST_SILENCE_SECONDS)
        if vitals.worker.state != "loading" and (seconds := self._silent_seconds()) > patience_seconds:
            return f"the engine has made no progress for {seconds:.0f} seconds"
        return None

    def why_unready(self) -> str | None:
        """A worker that has unloaded for want of work is ready: it loads when work comes."""
        return self.why_unhealthy() or (
            "the model is loading" if self.vitals.worker.state == "loading" else None
        )

    def collect(self) -> Metrics:
        worker = self.vitals.worker
        for name, (metric, meaning) in _TOTALS.items():
            yield counter(metric, meaning, worker.counters.get(name, 0))
        for name, (metric, meaning) in _LEVELS.items():
            yield gauge(metric, meaning, worker.counters.get(name, 0))
        states = {state: state == worker.state for state in get_args(WorkerState)}
        yield gauge("haloq_memory_ledger_bytes", "The memory plan.", worker.counters["ledger_bytes"], "item")
        yield gauge("haloq_worker_state", "1 for the present state.", states, "state")
        yield gauge("haloq_worker_healthy", "What /health answers.", self.why_unhealthy() is None)
        yield gauge("haloq_worker_requests", "Requests in hand.", worker.requests)
        yield gauge("haloq_worker_start_time_seconds", "When the worker started.", worker.started_at)
        yield gauge("haloq_engine_silent_seconds", "Since its last sign of progress.", self._silent_seconds())
        yield counter("haloq_requests_total", "Results stored.", self._outcomes, "outcome")
        yield counter("haloq_flagged_answers_total", "Answers that should be looked at.", self._flags, "flag")
        for histogram in (self._wait, self._duration):
            for family in histogram.collect():
                family.samples = [each for each in family.samples if not each.name.endswith("_created")]
                yield family

    def _silent_seconds(self) -> float:
        vitals = self.vitals
        return time.monotonic() - vitals.engine_heard_at if vitals.engine_pid else 0.0


def _histogram(name: str, meaning: str) -> Histogram:
    return Histogram(name, meaning, buckets=_BUCKETS_SECONDS, registry=None)
