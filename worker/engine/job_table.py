"""The jobs in an engine, from submission to outcome, and the part that each has in the present step."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import cast

from haloq.api.wire.errors import RequestError
from haloq.worker.engine.admission import Admission
from haloq.worker.engine.checkpoints import Checkpoints
from haloq.worker.engine.job import Job, Outcome
from haloq.worker.engine.sampler import PromptRow, Row
from haloq.worker.engine.sampling import Drawn
from haloq.worker.engine.scheduler import ScheduledChunk, ScheduledStep
from haloq.worker.engine.sequence import Sequence
from haloq.worker.layers.batch import Tile
from haloq.worker.layers.image import Image
from haloq.worker.memory.counters import Counters


class JobTable:
    def __init__(self, admission: Admission, checkpoints: Checkpoints | None, counters: Counters) -> None:
        self._admission, self._checkpoints, self._counters = admission, checkpoints, counters
        self._ended: list[Sequence] = []  # they keep their pages until the step is over
        self.jobs: dict[str, list[Sequence]] = {}
        self.live_jobs: set[str] = set()
        self.outcomes: list[Outcome] = []
        self.in_step: dict[Sequence, ScheduledChunk] = {}

    def add(self, job: Job) -> None:
        if job.id in self.jobs:
            raise ValueError(f"the job {job.id} is already running")
        if self._checkpoints:
            self._checkpoints.resume_answers(job)
        sequences = [Sequence(job, choice) for choice in job.choices if not choice.finished]
        self.jobs[job.id] = sequences
        if job.live:
            self.live_jobs.add(job.id)
        self._admission.enqueue(sequences)
        if job.choices[0].finished:  # it came back whole from a checkpoint
            self._counters.cached_tokens += len(job.prompt)
        if not sequences:
            self._finish(job)

    def cancel(self, job_id: str) -> None:
        self.live_jobs.discard(job_id)
        for sequence in self.jobs.pop(job_id, []):
            self._end(sequence)
            if chunk := self.in_step.get(sequence):
                chunk.cancelled = True
        self._release([])

    @contextmanager
    def running(self, step: ScheduledStep) -> Iterator[None]:
        """If the step is broken off, states that it has half written are dropped, and their work waits."""
        own = {chunk.sequence: chunk for chunk in step.chunks}
        paused = self.in_step  # the sweep, if this is a nested step
        self.in_step = self._admission.in_step = paused | own
        torn = [] if self._admission.pool.rewinds else list(own)
        try:
            yield
            torn = []
            for sequence, chunk in own.items():
                if chunk.error and not sequence.ended:
                    self._finish(sequence.job, chunk.error)
        finally:
            self.in_step = self._admission.in_step = paused
            self._release(torn)

    def accept(self, row: Row, drawn: Drawn | RequestError | None) -> None:
        sequence = row.sequence if isinstance(row, PromptRow) else row
        if sequence is None or drawn is None or sequence.ended:
            return
        if isinstance(drawn, RequestError):
            self._finish(sequence.job, drawn)
        elif isinstance(row, PromptRow):
            sequence.job.prompt_logprobs.append(drawn.logprob, drawn.top)
        else:
            self._append(sequence, drawn)

    def _append(self, sequence: Sequence, drawn: Drawn) -> None:
        try:
            sequence.choice.accept(drawn)
        except RequestError as error:
            self._finish(sequence.job, error)
            return
        self._counters.decode_tokens += 1
        sequence.append(drawn.token)
        if sequence.choice.finished:
            self._end(sequence)
            if all(each.ended for each in self.jobs[sequence.job.id]):
                self._finish(sequence.job)

    def take_outcomes(self) -> list[Outcome]:
        outcomes, self.outcomes = self.outcomes, []
        return outcomes

    def take_live_outcomes(self) -> list[Outcome]:
        live = [outcome for outcome in self.outcomes if outcome.job.live]
        self.outcomes = [outcome for outcome in self.outcomes if not outcome.job.live]
        return live

    def coming_images(self) -> Iterator[Image]:
        for sequence in chain(self._admission.running, self._admission.waiting):
            for image in sequence.job.images:
                if image.starts[-1] >= sequence.position:
                    yield image

    def count_levels(self) -> None:
        self._counters.running_sequences = len(self._admission.running)
        self._counters.waiting_jobs = len({sequence.job for sequence in self._admission.waiting})

    def _finish(self, job: Job, error: RequestError | None = None) -> None:
        sequences = self.jobs.pop(job.id)
        self.live_jobs.discard(job.id)
        for sequence in sequences:
            self._end(sequence)
        if self._checkpoints:
            self._checkpoints.forget(job)
        cached_tokens = sequences[0].cached_tokens if sequences and sequences[0].is_first else len(job.prompt)
        self.outcomes.append(Outcome(job, cached_tokens, error))

    def _end(self, sequence: Sequence) -> None:
        sequence.ended = True
        self._ended.append(sequence)

    def _release(self, torn: list[Sequence]) -> None:
        if (leaving := [each for each in self._ended if each not in self.in_step]) or torn:
            self._ended = [each for each in self._ended if each in self.in_step]
            self._admission.release(leaving, torn)
        self.count_levels()


def rows_of(tile: Tile) -> list[Row]:
    """What each row of a tile's logits is for."""
    rows: list[Row] = []
    for part in tile.parts:
        sequence, last = cast(ScheduledChunk, part.chunk).sequence, len(part.chunk.tokens) - 1
        for position in range(part.start, part.stop):
            rows.append(
                None if sequence.ended else sequence if position == last else PromptRow(sequence, position)
            )
    return rows
