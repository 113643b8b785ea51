"""A worker's recent speed, and from it the time that its prompts still need."""

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from haloq.api.wire.status import Prefill

_WINDOW_SECONDS = 20.0


class _Sample(NamedTuple):
    at: float
    prefill_tokens: int
    decode_tokens: int
    prefill_seconds: float


class Speeds:
    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque()
        self.prompt_tokens_per_second = self.output_tokens_per_second = 0.0
        self._seconds_per_prompt_token: float | None = None  # when nothing else is done

    def note(self, now: float, counters: Mapping[str, Any]) -> None:
        self._samples.append(last := _Sample(now, *(counters[name] for name in _Sample._fields[1:])))
        while len(self._samples) > 2 and now - self._samples[1].at > _WINDOW_SECONDS:
            self._samples.popleft()
        seconds, prompt, output, prefill_seconds = (
            b - a for a, b in zip(self._samples[0], last, strict=True)
        )
        if seconds:
            self.prompt_tokens_per_second, self.output_tokens_per_second = prompt / seconds, output / seconds
        if prompt:
            self._seconds_per_prompt_token = prefill_seconds / prompt

    def prefills(self, prompts: Mapping[str, tuple[int, int]]) -> dict[str, Prefill]:
        """By batch. Takes the tokens done and in all of each prompt in the engine, by ticket."""
        by_batch = defaultdict(list)
        for ticket, (done, total) in prompts.items():
            by_batch[ticket.partition(":")[0]].append((done, total))
        found = {}
        for batch_id, each in by_batch.items():
            done, total = map(sum, zip(*each, strict=True))
            pace = self._seconds_per_prompt_token
            found[batch_id] = Prefill(len(each), total, done, pace and (total - done) * pace)
        return found
