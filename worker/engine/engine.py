"""The engine's loop: admit, choose a step, run the model, sample."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from haloq.api.wire.errors import RequestError
from haloq.worker.engine.checkpoints import Checkpoints
from haloq.worker.engine.footprint import Footprint
from haloq.worker.engine.job import Job, Outcome
from haloq.worker.engine.job_table import JobTable, rows_of
from haloq.worker.engine.prompt_progress import PromptProgress
from haloq.worker.engine.sampler import Sampler
from haloq.worker.engine.scheduler import ScheduledStep, Scheduler
from haloq.worker.engine.sequence import Tokens
from haloq.worker.files.held import HeldFiles
from haloq.worker.layers.batch import Chunk
from haloq.worker.layers.image import Image
from haloq.worker.layers.model import Model
from haloq.worker.memory.counters import Counters, EngineInfo, StepMeter

_PAUSED_SECONDS = 0.05


class NestedSteps(NamedTuple):
    """A second instance of the model, with a small scratch of its own, which runs while a sweep pauses."""

    model: Model[Any]
    rows: int
    sequences: int


class Engine:
    def __init__(
        self,
        model: Model[Any],
        scheduler: Scheduler,
        footprint: Footprint,
        checkpoints: Checkpoints | None,
        info: EngineInfo,
        counters: Counters,
        on_progress: Callable[[], None] | None,
        nested_steps: NestedSteps | None = None,
        files: HeldFiles | None = None,
    ) -> None:
        # Looked at after weights are read, and before anything that came of them is kept.
        self._files = files or HeldFiles(())
        self._nested_steps = nested_steps
        self.model, self.info, self.counters = model, info, counters
        self._scheduler, self._admission, self._footprint = scheduler, scheduler.admission, footprint
        self._checkpoints, self._on_progress = checkpoints, on_progress
        self._job_table = JobTable(scheduler.admission, checkpoints, counters)
        self.prompts = PromptProgress(self._job_table, counters)
        self._sampler = Sampler(model.backend, model.layout.vocabulary, info.max_sequences)

    def step(self) -> list[Outcome]:
        """One sweep or one decode step. Returns the jobs that have ended."""
        self._files.require_unchanged()
        self._footprint.admit()
        self._job_table.count_levels()
        if self.model.images:
            self.model.images.expect(self._job_table.coming_images())
        if step := self._scheduler.next_step():
            with self.prompts.following(step):
                self._run(step, self.model)
            if self._checkpoints:
                self._checkpoints.save(self._admission.running, only_due=True)
        elif self._job_table.jobs:  # admission waits for memory, which is not a stall
            self._report_progress()
            time.sleep(_PAUSED_SECONDS)
        return self._job_table.take_outcomes()

    def _run(self, step: ScheduledStep, model: Model[Any]) -> None:
        meter, prompt_tokens = (
            StepMeter(self.counters, step.is_sweep),
            sum(chunk.prompt_tokens for chunk in step.chunks),
        )

        def on_progress(share_done: float) -> None:
            meter.reach(int(prompt_tokens * share_done))
            # A decode step is short, and ending it half way would tear every state in it.
            self._report_progress(may_interrupt=step.is_sweep)
            if self.has_live_calls and step.is_sweep and model is self.model:
                self._run_nested_steps(step)
                meter.skip()

        with self._job_table.running(step):
            for tile, logits in model.forward(step.chunks, step.is_sweep, on_progress):
                rows = rows_of(tile)
                self._sampler.prepare(rows)  # the layers are queued, so masks are made while they run
                self._sampler.launch(logits)
                self._files.require_unchanged()
                for row, drawn in zip(rows, self._sampler.collect(), strict=True):
                    self._job_table.accept(row, drawn)
            self._files.require_unchanged()
            done = [chunk for chunk in step.chunks if not chunk.cancelled]
            for chunk in done:
                self._scheduler.advance(chunk)
        self.counters.cached_tokens += sum(chunk.cached_tokens for chunk in done)
        meter.finish(sum(chunk.prompt_tokens for chunk in done))

    def _run_nested_steps(self, sweep: ScheduledStep) -> None:
        if not self._nested_steps or self._footprint.streaming:
            return
        model, rows, sequences = self._nested_steps
        with_images = not (model.images and model.images.encoding)
        while True:
            self._footprint.admit()
            if not (step := self._scheduler.next_nested_step(sweep, rows, sequences, with_images)):
                return
            self._run(step, model)
            self._report_progress()

    def _report_progress(self, may_interrupt: bool = True) -> None:
        self.counters.progress += 1
        self._footprint.poll()
        if self._on_progress and may_interrupt:
            self._on_progress()

    @property
    def idle(self) -> bool:
        return not (self._job_table.jobs or self._job_table.outcomes)

    @property
    def has_live_calls(self) -> bool:
        return bool(self._job_table.live_jobs)

    def take_live_outcomes(self) -> list[Outcome]:
        """May be called from `on_progress`, so that they need not wait for the end of a sweep."""
        return self._job_table.take_live_outcomes()

    def submit(self, job: Job) -> None:
        self._check(job.prompt, job.images, job.max_tokens)
        if job.images and job.prompt_top_logprobs is not None:
            raise RequestError("A prompt with an image has no log-probabilities.")
        if job.live and not self.has_live_calls:
            self._scheduler.turns.reset()
        self._job_table.add(job)

    def cancel(self, job_id: str) -> None:
        """May be called from `on_progress`. The job's checkpoint stays, as it may be run again."""
        self._job_table.cancel(job_id)

    def checkpoint(self) -> None:
        if self._job_table.in_step:
            raise RuntimeError("states are half written inside a step, and cannot be saved")
        self._files.require_unchanged()
        if self._checkpoints:
            self._checkpoints.save(self._admission.running, only_due=False)

    def logits(
        self, tokens: ArrayLike, first: int = 0, images: tuple[Image, ...] = ()
    ) -> Iterator[NDArray[np.float32]]:
        """The logits after each token from position `first` on, in blocks of rows."""
        ids = np.asarray(tokens, np.int32)
        self._check(ids, images, 0)
        if not self.idle:
            raise RuntimeError("logits need an idle engine")
        while self._admission.prefix_cache.evict():
            pass
        pool, sweep_tokens = self._admission.pool, self.info.sweep_tokens
        state = pool.new()
        try:
            for start in range(0, len(ids), sweep_tokens):
                stop = min(start + sweep_tokens, len(ids))
                pool.grow(state, stop)
                chunk = Chunk(state, ids, start, stop, first_needed=first, first_logit=first, images=images)
                for _, logits in self.model.forward([chunk], True, lambda _: self._report_progress()):
                    block = self.model.backend.download(logits)
                    self._files.require_unchanged()
                    yield block
                if chunk.error:
                    raise chunk.error
        finally:
            pool.drop(state)

    def close(self) -> None:
        if self.model.images:
            self.model.images.expect(())
        self._footprint.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check(self, tokens: Tokens, images: tuple[Image, ...], answer_tokens: int) -> None:
        if tokens.ndim != 1 or not len(tokens):
            raise RequestError("The prompt is empty. It needs at least one token.")
        if len(tokens) + answer_tokens > self.info.context:
            raise RequestError(
                f"The request needs {len(tokens) + answer_tokens} tokens, {len(tokens)} of them for the "
                f"prompt, but the context is {self.info.context}. Shorten it or raise --context.",
                "context_length_exceeded",
            )
        if images and not self.model.images:
            raise RequestError("The request has an image, but the model has no vision.")
        in_image = np.zeros(len(tokens), bool)
        for image in images:
            for start in image.starts:
                in_image[start : start + image.frame_tokens] = True
        if ((tokens < 0) != in_image).any() or tokens.max() >= self.model.layout.vocabulary:
            raise RequestError(
                f"A token id is outside the vocabulary, 0 to {self.model.layout.vocabulary - 1}."
            )
