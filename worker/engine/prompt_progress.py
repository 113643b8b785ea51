"""How far the engine is with each prompt, also in the middle of a sweep."""

from collections.abc import Iterator
from contextlib import contextmanager

from haloq.worker.engine.job_table import JobTable
from haloq.worker.engine.scheduler import ScheduledChunk, ScheduledStep
from haloq.worker.memory.counters import Counters


class PromptProgress:
    def __init__(self, job_table: JobTable, counters: Counters) -> None:
        self._job_table, self._counters = job_table, counters
        self._chunks: list[ScheduledChunk] = []
        self._tokens_before = 0

    @contextmanager
    def following(self, step: ScheduledStep) -> Iterator[None]:
        self._chunks, self._tokens_before = step.chunks, self._counters.prefill_tokens
        try:
            yield
        finally:
            self._chunks = []

    def unread(self) -> dict[str, tuple[int, int]]:
        """The tokens done and in all, by job. A sweep goes by layers, so its prompts advance together."""
        swept_tokens = sum(chunk.prompt_tokens for chunk in self._chunks)
        share = min((self._counters.prefill_tokens - self._tokens_before) / max(swept_tokens, 1), 1)
        reached = {chunk.sequence: chunk.start + int(share * chunk.prompt_tokens) for chunk in self._chunks}
        found = {}
        for job_id, (first, *_) in self._job_table.jobs.items():
            if (done := reached.get(first, first.position)) < len(first.job.prompt):
                found[job_id] = (done, len(first.job.prompt))
        return found
