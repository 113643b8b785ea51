"""What runs next: a sweep over prompts, or a decode step. Plain bookkeeping, which needs no model."""

from dataclasses import dataclass

from haloq.worker.engine.seats import Seats
from haloq.worker.engine.sequence import Sequence

# Answers wait while this many full sweeps gather more of them. Then they get a step for every so many prompt
# tokens that went first, so that no stream of prompts can starve them.
_SWEEPS_BEFORE_DECODE = 4
_PROMPT_TOKENS_FOR_A_STEP = 2048


class Run:
    """A sequence's part of a step: tokens up to `stop`, towards a state that is complete at `horizon`."""

    def __init__(self, sequence: Sequence, stop: int, horizon: int) -> None:
        self.sequence, self.start, self.stop, self.horizon = sequence, sequence.position, stop, horizon
        # A job's prompt counts once, whatever its number of choices.
        self.prompt_tokens = sequence.is_first * max(0, min(stop, len(sequence.job.prompt)) - self.start)
        self.cached_tokens = (
            sequence.cached_tokens if sequence.is_first and self.start == sequence.base else 0
        )


@dataclass(frozen=True)
class Step:
    runs: list[Run]
    is_sweep: bool


class Scheduler:
    def __init__(self, seats: Seats, sweep_tokens: int, sweep_cost_in_steps: float) -> None:
        """`sweep_cost_in_steps` is what even a small sweep costs in weight reads, against one decode step."""
        self.seats = seats
        self.sweep_tokens = sweep_tokens
        self.sweep_cost_in_steps = sweep_cost_in_steps
        self._steps_wasted = 0.0
        self._tokens_ahead_of_answers = 0
        self._steps_owed = 0

    def next_step(self) -> Step | None:
        ready = [sequence for sequence in self.seats.seated if sequence.state]
        answering = [sequence for sequence in ready if sequence.tokens_to_compute == 1]
        prompts = [sequence for sequence in ready if sequence.tokens_to_compute > 1]
        if not ready:
            return None
        if not answering:
            self._tokens_ahead_of_answers = self._steps_owed = 0
        if prompts and not (answering and self._decode_first(len(answering), prompts)):
            step = Step(self._fill_sweep(prompts), is_sweep=True)
            self._note_sweep(step, len(answering))
        else:
            self._tokens_ahead_of_answers, self._steps_owed = 0, max(0, self._steps_owed - 1)
            step = Step([Run(each, len(each.tokens), len(each.tokens)) for each in answering], is_sweep=False)
        for run in step.runs:
            assert run.sequence.state
            self.seats.pool.grow(run.sequence.state, run.stop)
        return step

    def advance(self, run: Run) -> None:
        """Records that the model has computed a run."""
        sequence = run.sequence
        assert sequence.state
        sequence.state.length, sequence.horizon = run.stop, run.horizon
        if sequence.marks:
            self.seats.pass_marks(sequence)

    def _decode_first(self, answering: int, prompts: list[Sequence]) -> bool:
        """A small sweep is put off until the seats that it leaves idle have cost as much as it does."""
        if self._steps_owed:
            return True
        if sum(sequence.tokens_to_compute for sequence in prompts) >= self.sweep_tokens:
            return False
        idle = len(self.seats.seated) - answering
        self._steps_wasted += idle / (idle + answering)
        # Right after a sweep, what is left over is finished before any answer starts.
        return not self._tokens_ahead_of_answers and self._steps_wasted < self.sweep_cost_in_steps

    def _note_sweep(self, step: Step, answering: int) -> None:
        self._steps_wasted = 0
        self._tokens_ahead_of_answers += sum(run.stop - run.start for run in step.runs)
        if answering and self._tokens_ahead_of_answers >= _SWEEPS_BEFORE_DECODE * self.sweep_tokens:
            self._steps_owed = -(-self._tokens_ahead_of_answers // _PROMPT_TOKENS_FOR_A_STEP)

    def _fill_sweep(self, prompts: list[Sequence]) -> list[Run]:
        """In order of arrival, but prompts that can be finished in half a sweep pass a longer one."""
        horizons = {sequence: self._horizon(sequence) for sequence in prompts}
        lengths: dict[Sequence, int] = {}
        room = self.sweep_tokens
        for sequence in prompts:
            if room - (wanted := horizons[sequence] - sequence.position) >= self.sweep_tokens / 2:
                lengths[sequence] = wanted
                room -= wanted
        for sequence in prompts:
            if room and sequence not in lengths:
                lengths[sequence] = min(room, horizons[sequence] - sequence.position)
                room -= lengths[sequence]
        return [Run(each, each.position + length, horizons[each]) for each, length in lengths.items()]

    def _horizon(self, sequence: Sequence) -> int:
        if self.seats.pool.rewinds:
            return len(sequence.tokens)
        return min(sequence.marks, default=len(sequence.tokens))
