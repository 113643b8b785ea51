"""Which sequences hold state, and what each starts from: nothing, a saved prefix or another sequence."""

from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from haloq.worker.engine.checkpoints import Checkpoints, Saved
from haloq.worker.engine.prefix_cache import PrefixCache, Snapshot
from haloq.worker.engine.sequence import Sequence, common_length
from haloq.worker.memory.counters import Counters
from haloq.worker.memory.pages import PagePool, State

# Sharing fewer tokens is not worth waiting a sweep for.
LEAST_SHARED_TOKENS = 32
# A prompt this long is taken for a document with a question at its end, which may come back with another.
LONG_PROMPT_TOKENS = 1024
_LONGEST_QUESTION_TOKENS = 512
_LEAST_LIVE_SEQUENCES = 8
_RESERVE_PARTS = 8  # batches leave at most one of so many pages to live calls


@dataclass(frozen=True)
class _Start:
    length: int
    leader: Sequence | None = None
    snapshot: Snapshot | None = None
    saved: Saved | None = None


class Admission:
    """Admits sequences in order of arrival, each only once all the pages that it may need are certain.

    Live ones go first. They are counted apart, and take pages from the others if they must.
    """

    def __init__(
        self,
        pool: PagePool,
        max_sequences: int,
        pruning_reach: int,
        counters: Counters,
        checkpoints: Checkpoints | None = None,
        live_tokens: int = 0,
    ) -> None:
        """Pages for a live call of `live_tokens` are kept free, so that it seldom has to take any."""
        self.pool = pool
        self._pages = 0
        self.prefix_cache = PrefixCache(pool)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.in_step: Collection[Sequence] = ()  # their states are half written
        self.max_sequences = max_sequences
        self._live_pages = pool.shape.pages(live_tokens) if live_tokens else 0
        self._pruning_reach = pruning_reach
        self._counters = counters
        self._checkpoints = checkpoints
        self._blocked = False

    def enqueue(self, sequences: list[Sequence]) -> None:
        self.waiting.extend(sequences)
        if sequences and sequences[0].job.live:
            self.waiting, self._blocked = _live_first(self.waiting), False

    def admit(self, pages: int) -> None:
        """`pages` is how many the pool may hold from now on. Within a step, only live calls get in."""
        if pages != self._pages:
            self._pages, self._blocked = pages, False
            self._make_room(0)
        while self.waiting and not self._blocked and self._is_within_limit(self.waiting[0]):
            sequence = self.waiting[0]
            start = self._best_start(sequence)
            shared = 0 if start.saved else start.length // self.pool.shape.page_tokens
            wanted = self.pool.shape.pages(sequence.longest) - shared + self._pages_to_leave(sequence)
            if self._make_room(wanted, start.snapshot):
                if self._begin(sequence, start):
                    self.running.append(self.waiting.popleft())
                    # Only now are its pages promised, so that a snapshot cannot take them.
                    if start.leader and start.leader.state:
                        self.pass_fork_points(start.leader)
                    self._add_likely_fork_points(sequence)
            elif sequence.job.live and self._preempt_one():
                continue
            # The snapshot itself may be what is in the way.
            elif self.running or not self.prefix_cache.evict():
                self._counters.admission_waits += 1
                self._blocked = bool(self.running) and not self.in_step
                return

    def _is_within_limit(self, sequence: Sequence) -> bool:
        live = sum(each.job.live for each in self.running)
        if sequence.job.live:
            return live < max(self.max_sequences, _LEAST_LIVE_SEQUENCES)
        return not self.in_step and len(self.running) - live < self.max_sequences

    def _pages_to_leave(self, sequence: Sequence) -> int:
        if sequence.job.live or not self.running:
            return 0
        return min(self._live_pages, self._pages // _RESERVE_PARTS)

    def _preempt_one(self) -> bool:
        """Sends back the sequence of a batch that has the least to compute again."""
        others = [each for each in reversed(self.running) if not each.job.live and each not in self.in_step]
        if not others:
            return False
        leaving = min(others, key=lambda each: each.position - each.base)
        if self._checkpoints:
            self._checkpoints.save([leaving], only_due=False)
        self.release([], [leaving])
        return True

    def pass_fork_points(self, sequence: Sequence) -> None:
        """Forks and saves at the fork points that the sequence has reached."""
        assert sequence.state
        for length in sorted(point for point in sequence.fork_points if point <= sequence.position):
            for follower in sequence.fork_points.pop(length):
                self._start_from(follower, self.pool.fork(sequence.state, length))
            if self._make_room(self.pool.shape.fixed_pages):
                self.prefix_cache.save(sequence.tokens[:length], sequence.state)
            if self._checkpoints and length >= LONG_PROMPT_TOKENS // 2:
                self._checkpoints.keep_prefix(sequence.tokens[:length], sequence.state)

    def release(self, ended: Iterable[Sequence], torn: Iterable[Sequence] = ()) -> None:
        """Torn sequences go back to the head of the queue, as do the followers of any who leave."""
        leaving, orphans = set(ended), set(torn)
        for sequence in self.running:  # a leader is always admitted before its followers
            if sequence in leaving or sequence in orphans:
                orphans.update(*sequence.fork_points.values())
                sequence.fork_points.clear()
                if sequence.state:
                    self.pool.drop(sequence.state)
                sequence.state, sequence.base = None, 0
        gone = leaving | orphans
        returning = [sequence for sequence in self.running if sequence in orphans]
        self.waiting = _live_first(each for each in [*returning, *self.waiting] if each not in leaving)
        self.running = [sequence for sequence in self.running if sequence not in gone]
        for sequence in self.running:
            for followers in sequence.fork_points.values():
                followers[:] = [follower for follower in followers if follower not in gone]
        self._blocked = False

    def _best_start(self, sequence: Sequence) -> _Start:
        # The rest must go through the model, for its logits.
        tokens = sequence.tokens[: sequence.first_logit]
        length, snapshot = self.prefix_cache.find(tokens)
        best = _Start(length, snapshot=snapshot)
        if self._checkpoints and (saved := self._checkpoints.find(sequence)) and saved.length > best.length:
            best = _Start(saved.length, saved=saved)
        for leader in self.running:
            length = common_length(tokens, leader.tokens[:-1])
            if leader in self.in_step or (sequence.job.live and not leader.job.live):
                length = self._length_at_hand(leader, length)
            # Choices of one job share any prompt, however short.
            gain = 1 if leader.job is sequence.job or length in leader.fork_points else LEAST_SHARED_TOKENS
            if length >= max(1, best.length + (0 if best.saved else gain)) and self._can_fork(leader, length):
                best = _Start(length, leader=leader)
        return best

    def _length_at_hand(self, leader: Sequence, common: int) -> int:
        """How much of a common prefix can be forked without waiting for the leader."""
        if not leader.state:
            return 0
        if self.pool.rewinds:
            return min(common, leader.position)
        return common if common == leader.position and leader not in self.in_step else 0

    def _can_fork(self, leader: Sequence, length: int) -> bool:
        if length in leader.fork_points or (leader.state and self.pool.rewinds):
            return True
        if length < leader.position or (length == leader.position and not leader.state):
            return False
        # Otherwise pruning may already have skipped rows that a state of this length needs.
        return length >= min(leader.horizon, leader.position + self._pruning_reach)

    def _begin(self, sequence: Sequence, start: _Start) -> bool:
        sequence.base = sequence.horizon = start.length
        if start.leader:
            start.leader.fork_points.setdefault(start.length, []).append(sequence)
        elif start.snapshot:
            self.prefix_cache.touch(start.snapshot)
            self._start_from(sequence, self.pool.fork(start.snapshot.state, start.length))
        else:
            state = self.pool.new()
            if start.saved and self._checkpoints:
                self.pool.grow(state, start.length)
                if not self._checkpoints.load(start.saved, sequence.tokens, state):
                    self.pool.drop(state)
                    return False
                state.length, sequence.horizon = start.length, start.saved.horizon
            self._start_from(sequence, state)
        return True

    def _start_from(self, sequence: Sequence, state: State) -> None:
        sequence.state = state
        sequence.cached_tokens = min(state.length, len(sequence.job.prompt))

    def _add_likely_fork_points(self, sequence: Sequence) -> None:
        prompt = sequence.job.prompt
        others = [*self.prefix_cache.recent_prompts, *([self.waiting[0].job.prompt] if self.waiting else [])]
        lengths = {max((common_length(prompt[:-1], other) for other in others), default=0)}
        lengths.update(sequence.job.fork_points)
        if len(prompt) >= LONG_PROMPT_TOKENS and sequence.job.identity:
            guess = len(prompt) - min(_LONGEST_QUESTION_TOKENS, len(prompt) // 8)
            # No two prompts part inside an image.
            if max(*lengths, sequence.base) < guess - _LONGEST_QUESTION_TOKENS and prompt[guess:].min() >= 0:
                lengths.add(guess)
        for length in lengths:
            if sequence.base + LEAST_SHARED_TOKENS <= length < len(prompt) and self._can_fork(
                sequence, length
            ):
                sequence.fork_points.setdefault(length, [])
        self.prefix_cache.recent_prompts.append(prompt)

    def _make_room(self, pages: int, sparing: Snapshot | None = None) -> bool:
        promised = sum(map(self._pages_to_come, self.running))
        while self.pool.used + promised + pages > self._pages:
            if not self.prefix_cache.evict(sparing):
                return False
        return True

    def _pages_to_come(self, sequence: Sequence) -> int:
        shape, state = self.pool.shape, sequence.state
        held = len(state.fixed) + len(state.pages) if state else sequence.base // shape.page_tokens
        return shape.pages(sequence.longest) - held


def _live_first(sequences: Iterable[Sequence]) -> deque[Sequence]:
    return deque(sorted(sequences, key=lambda sequence: not sequence.job.live))
