"""What runs next: a sweep over prompts, or a decode step. Plain bookkeeping, which needs no model."""

from dataclasses import dataclass

from haloq.worker.engine.admission import Admission
from haloq.worker.engine.sequence import Sequence
from haloq.worker.engine.turns import Turns
from haloq.worker.layers.batch import Chunk

# Answers wait while this many full sweeps gather more of them. Then they get a step for every so many prompt
# tokens that went first, so that no stream of prompts can starve them.
_SWEEPS_BEFORE_DECODE = 4
_PROMPT_TOKENS_FOR_A_STEP = 2048
# Of the engine's time, while live calls want it all.
_BATCHES_SHARE = 0.1
_LIVE_SWEEP_SHARE = 0.5
# Where every pass reads the disk, a live prompt that needs more nested steps is quicker in a sweep.
_MOST_STREAMED_NESTED_STEPS = 4


class ScheduledChunk(Chunk):
    """A sequence's chunk of a step: tokens up to `stop`, towards a state that is complete at `horizon`."""

    def __init__(self, sequence: Sequence, stop: int, horizon: int) -> None:
        assert sequence.state
        first_logit, images = sequence.first_logit, sequence.job.images
        first_needed = min(horizon - 1, first_logit)
        super().__init__(
            sequence.state, sequence.tokens, sequence.position, stop, first_needed, first_logit, images
        )
        self.sequence, self.horizon = sequence, horizon
        # A job's prompt counts once, whatever its number of choices.
        self.prompt_tokens = sequence.is_first * max(0, min(stop, len(sequence.job.prompt)) - self.start)
        self.cached_tokens = (
            sequence.cached_tokens if sequence.is_first and self.start == sequence.base else 0
        )


@dataclass(frozen=True)
class ScheduledStep:
    chunks: list[ScheduledChunk]
    is_sweep: bool


class Scheduler:
    def __init__(self, admission: Admission, sweep_tokens: int, sweep_cost_in_steps: float) -> None:
        """`sweep_cost_in_steps` is what even a small sweep costs in weight reads, against one decode step."""
        self.admission = admission
        self.sweep_tokens = sweep_tokens
        self.sweep_cost_in_steps = sweep_cost_in_steps
        self._steps_wasted = 0.0
        self._tokens_ahead_of_answers = 0
        self._steps_owed = 0
        self.turns = Turns()
        self._left_live_prompts = False

    def next_step(self) -> ScheduledStep | None:
        ready = [sequence for sequence in self.admission.running if sequence.state]
        live = [sequence for sequence in ready if sequence.job.live]
        if len(live) in (0, len(ready)):
            self.turns.reset()
        if not ready:
            return None
        answering, prompts = _by_phase([sequence for sequence in ready if not sequence.job.live])
        if live and (len(live) == len(ready) or self.turns.live_goes(_BATCHES_SHARE)):
            # With every weight in memory, more answers make a step little longer.
            riders = answering if self._is_resident else []
            return self._with_pages(
                self._live_step(live, riders, self.sweep_tokens, self.admission.max_sequences)
            )
        if not answering:
            self._tokens_ahead_of_answers = self._steps_owed = 0
        if prompts and not (answering and self._decode_first(len(answering), prompts)):
            step = ScheduledStep(self._fill_sweep(prompts, self.sweep_tokens), is_sweep=True)
            self._note_sweep(step, len(answering))
        else:
            self._tokens_ahead_of_answers, self._steps_owed = 0, max(0, self._steps_owed - 1)
            step = _decode_step([*answering, *_by_phase(live)[0]][: self.admission.max_sequences])
        return self._with_pages(step)

    def next_nested_step(
        self, sweep: ScheduledStep, rows: int, sequences: int, with_images: bool
    ) -> ScheduledStep | None:
        """A step of live calls, of at most this size, for which a running sweep should pause."""
        live = [
            sequence
            for sequence in self.admission.running
            if sequence.job.live
            and sequence.state
            and sequence not in self.admission.in_step
            and (with_images or not sequence.job.images or sequence.choice.tokens)
            and (self._is_resident or sequence.tokens_to_compute <= _MOST_STREAMED_NESTED_STEPS * rows)
        ]
        is_live = sweep.chunks[0].sequence.job.live
        if not live or (is_live and sum(chunk.stop - chunk.start for chunk in sweep.chunks) <= rows):
            if not is_live:
                self.turns.reset()
            return None
        if not self.turns.live_goes(_LIVE_SWEEP_SHARE if is_live else _BATCHES_SHARE):
            return None
        return self._with_pages(self._live_step(live, [], rows, sequences))

    @property
    def _is_resident(self) -> bool:
        return self.sweep_cost_in_steps <= 1

    def _live_step(
        self, live: list[Sequence], riders: list[Sequence], rows: int, sequences: int
    ) -> ScheduledStep:
        answering, prompts = _by_phase(live)
        # After a sweep that left its prompts unfinished, the answers have a step.
        if prompts and not (answering and self._left_live_prompts):
            chunks = self._fill_sweep(prompts[:sequences], rows)
            self._left_live_prompts = any(chunk.stop < chunk.horizon for chunk in chunks)
            return ScheduledStep(chunks, is_sweep=True)
        self._left_live_prompts = False
        answering.sort(key=lambda sequence: len(sequence.choice.tokens))  # so that too many take turns
        return _decode_step([*answering, *riders][:sequences])

    def _with_pages(self, step: ScheduledStep) -> ScheduledStep:
        for chunk in step.chunks:
            self.admission.pool.grow(chunk.state, chunk.stop)
        return step

    def advance(self, chunk: ScheduledChunk) -> None:
        """Records that the model has computed a chunk."""
        sequence = chunk.sequence
        chunk.state.length, sequence.horizon = chunk.stop, chunk.horizon
        if sequence.fork_points:
            self.admission.pass_fork_points(sequence)

    def _decode_first(self, answering: int, prompts: list[Sequence]) -> bool:
        """A small sweep is put off until the sequences that it leaves idle have cost as much as it does."""
        if self._steps_owed:
            return True
        if sum(sequence.tokens_to_compute for sequence in prompts) >= self.sweep_tokens:
            return False
        idle = len(self.admission.running) - answering
        self._steps_wasted += idle / (idle + answering)
        # Right after a sweep, what is left over is finished before any answer starts.
        return not self._tokens_ahead_of_answers and self._steps_wasted < self.sweep_cost_in_steps

    def _note_sweep(self, step: ScheduledStep, answering: int) -> None:
        self._steps_wasted = 0
        self._tokens_ahead_of_answers += sum(chunk.stop - chunk.start for chunk in step.chunks)
        if answering and self._tokens_ahead_of_answers >= _SWEEPS_BEFORE_DECODE * self.sweep_tokens:
            self._steps_owed = -(-self._tokens_ahead_of_answers // _PROMPT_TOKENS_FOR_A_STEP)

    def _fill_sweep(self, prompts: list[Sequence], rows: int) -> list[ScheduledChunk]:
        """In order of arrival, but prompts that can be finished in half a sweep pass a longer one."""
        horizons = {sequence: self._horizon(sequence) for sequence in prompts}
        lengths: dict[Sequence, int] = {}
        room = rows
        for sequence in prompts:
            if room - (wanted := horizons[sequence] - sequence.position) >= rows / 2:
                lengths[sequence] = wanted
                room -= wanted
        for sequence in prompts:
            if room and sequence not in lengths:
                lengths[sequence] = min(room, horizons[sequence] - sequence.position)
                room -= lengths[sequence]
        return [
            ScheduledChunk(each, each.position + length, horizons[each]) for each, length in lengths.items()
        ]

    def _horizon(self, sequence: Sequence) -> int:
        if self.admission.pool.rewinds:
            return len(sequence.tokens)
        return min(sequence.fork_points, default=len(sequence.tokens))


def _by_phase(sequences: list[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
    """Those that are answering, and those with a prompt to compute."""
    answering = [sequence for sequence in sequences if sequence.tokens_to_compute == 1]
    return answering, [sequence for sequence in sequences if sequence.tokens_to_compute > 1]


def _decode_step(answering: list[Sequence]) -> ScheduledStep:
    return ScheduledStep(
        [ScheduledChunk(each, len(each.tokens), len(each.tokens)) for each in answering], is_sweep=False
    )
