"""Progress and summaries, on standard error."""

import shutil
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Self

from haloq.api.wire.flags import MEANINGS
from haloq.api.wire.status import Counts, Prefill, Worker
from haloq.worker.cli.terminal import say
from haloq.worker.units import format_duration

if TYPE_CHECKING:
    from haloq.worker.files.progress import ProgressBar

_BAR = "|{bar:10}| {desc}"
_RATE_SECONDS = 20.0
_LOG_SECONDS = 10.0


class Progress:
    """A bar on a terminal. A log gets its text now and then."""

    def __init__(self) -> None:
        self._on_terminal = sys.stderr.isatty()
        self._bar: ProgressBar | None = None
        self._began = self._shown_at = time.monotonic()
        self._shown_done: int | None = None
        self._samples: deque[tuple[float, int, int]] = deque()
        self._notes: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._erase()

    def note(self, text: str, topic: str | None = None) -> None:
        """Said once, or once for its topic."""
        if (topic or text) not in self._notes:
            self._notes.add(topic or text)
            self._erase()
            say(text)

    def show(
        self,
        counts: Counts,
        total: int,
        workers: Sequence[Worker],
        seconds_left: float | None,
        prefill: Prefill | None = None,
    ) -> None:
        now = time.monotonic()
        parts = [f"{counts.done:,}/{total:,} requests"]
        if counts.failed:
            parts.append(f"{counts.failed:,} failed")
        if seconds_left is not None:  # early, since a narrow terminal cuts the line
            parts.append(f"{format_duration(seconds_left)} left")
        if prefill:
            parts.append(prefill_text(prefill))
        if workers and all(worker.state == "loading" for worker in workers):
            share = max(worker.counters.get("loaded_share", 0) for worker in workers)
            parts.append("loading the model" + (f" ({share:.0%})" if share else ""))
        elif workers and any(rates := self._rates(now, workers)):  # no token moves while an image is encoded
            parts.append(f"{rates[0]:,.0f} prompt and {rates[1]:,.1f} output tokens/s")
        if len(workers) > 1:
            parts.append(f"{len(workers)} workers")
        line = ", ".join(parts)
        if self._on_terminal:
            self._draw(counts.done, total, line)
            return
        # A log hears of each new count at first, and less often as the hours go by.
        quiet_seconds = min(max((now - self._began) / 20, 1.0), 60.0)
        if counts.done == self._shown_done:
            quiet_seconds *= _LOG_SECONDS
        if now - self._shown_at >= quiet_seconds:
            say(line)
            self._shown_at, self._shown_done = now, counts.done

    def _rates(self, now: float, workers: Sequence[Worker]) -> tuple[float, float]:
        prompt = sum(worker.counters.get("prefill_tokens", 0) for worker in workers)
        output = sum(worker.counters.get("decode_tokens", 0) for worker in workers)
        if self._samples and (prompt < self._samples[-1][1] or output < self._samples[-1][2]):
            self._samples.clear()  # a worker has left
        self._samples.append((now, prompt, output))
        # One layer of a sweep can take long, so the span reaches back to before the last change.
        while len(self._samples) > 2 and now - self._samples[1][0] > _RATE_SECONDS:
            if self._samples[1][1:] == (prompt, output):
                del self._samples[1]
            else:
                self._samples.popleft()
        then, prompt_then, output_then = self._samples[0]
        if now - then < 0.5:
            return 0.0, 0.0
        return (prompt - prompt_then) / (now - then), (output - output_then) / (now - then)

    def _draw(self, done: int, total: int, text: str) -> None:
        # tqdm would draw nothing on a terminal that reports no size.
        columns, lines = shutil.get_terminal_size()
        if self._bar is None:
            from haloq.worker.files.progress import ProgressBar

            self._bar = ProgressBar(bar_format=_BAR, leave=False, ncols=columns - 1, nrows=lines)
        self._bar.n, self._bar.total, self._bar.ncols = done, max(total, done, 1), columns - 1
        self._bar.set_description_str(text)

    def _erase(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None


def prefill_text(prefill: Prefill) -> str:
    return f"read {prefill.tokens_done:,} of {prefill.tokens:,} prompt tokens in hand"


def summary(counts: Counts, total: int, examples: Mapping[str, str]) -> list[str]:
    """`examples` has a message for error codes."""
    outcome = f"{counts.succeeded:,} of {total:,} requests succeeded, {counts.failed:,} failed"
    lines = [
        outcome + (f", {total - counts.done:,} unfinished" if total > counts.done else ""),
        f"tokens: {counts.prompt_tokens:,} prompt ({counts.cached_tokens:,} cached), "
        f"{counts.completion_tokens:,} output",
    ]
    if counts.cut_off:
        lines.append(f"cut off at the token limit: {counts.cut_off:,}. Raise max_tokens for whole answers")
    if counts.flagged:
        reasons = "; ".join(f"{MEANINGS.get(code, code)} ({count:,})" for code, count in counts.flags.items())
        lines.append(f"flagged: {counts.flagged:,}. {reasons[:1].upper()}{reasons[1:]}")
    if counts.errors:
        code, count = next(iter(counts.errors.items()))
        example = f", as in {examples[code]}" if code in examples else ""
        lines.append(f"commonest error: {code} ({count:,}){example}")
    return lines
