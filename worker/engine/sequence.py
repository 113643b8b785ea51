"""One choice of one job on its way through the engine."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from haloq.worker.engine.job import Choice, Job
from haloq.worker.memory.pages import State

Tokens = NDArray[np.int32]


def common_length(a: Tokens, b: Tokens) -> int:
    length = min(len(a), len(b))
    # Most prompts part early, so look at the start first.
    if not length or a.item(0) != b.item(0):
        return 0
    for start, stop in ((0, min(length, 512)), (512, length)):
        if start < stop and (differs := a[start:stop] != b[start:stop]).any():
            return start + int(differs.argmax())
    return length


@dataclass(eq=False)
class Sequence:
    job: Job
    choice: Choice
    # The prompt and the answer so far. The last token is the one that has yet to go through the model.
    tokens: Tokens = field(init=False)
    state: State | None = None  # None while it waits for room, or for a leader to compute its prefix
    cached_tokens: int = 0
    ended: bool = False
    # Lengths at which its state is wanted, and who waits to fork there.
    fork_points: dict[int, list[Sequence]] = field(default_factory=dict)
    # The length of the prefix that it starts from.
    base: int = 0
    # The length for which its rows were last pruned. The state is complete there, but maybe not before.
    horizon: int = 0

    def __post_init__(self) -> None:
        # Choices share the prompt until they write, since a hundred may be waiting.
        prompt, written = self.job.prompt, np.array(self.choice.tokens, np.int32)
        self.tokens = self._room = np.concatenate([prompt, written]) if len(written) else prompt

    @property
    def is_first(self) -> bool:
        return self.choice is self.job.choices[0]

    @property
    def position(self) -> int:
        return self.state.length if self.state else self.base

    @property
    def tokens_to_compute(self) -> int:
        return len(self.tokens) - self.position

    @property
    def first_logit(self) -> int:
        """The first position whose logits are still wanted."""
        job = self.job
        if job.prompt_top_logprobs is not None and self.is_first and not self.choice.tokens:
            return len(job.prompt_logprobs)
        return len(self.tokens) - 1

    @property
    def longest(self) -> int:
        """The most tokens that its state will hold. The last one sampled never enters it."""
        return len(self.job.prompt) + self.job.max_tokens - 1

    def append(self, token: int) -> None:
        length = len(self.tokens)
        if length == len(self._room):
            self._room = np.concatenate([self.tokens, np.empty(256, np.int32)])
        self._room[length] = token
        self.tokens = self._room[: length + 1]
