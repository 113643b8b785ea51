"""Reads an answer token by token, so that a stop string ends it at once."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from haloq.worker.frontend.tokenizer import Tokenizer

_BEFORE_CALL = re.compile(rb"\n{0,2}<?\Z")  # the text that leads to a call's marker, in any format
# A format may yet take these off the end of a text: with what leads to a marker, or with a code fence.
_UNSETTLED = " \t\r\n<`"


class Phase(Enum):
    REASONING = auto()
    CONTENT = auto()
    CALLS = auto()


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str


@dataclass(frozen=True)
class Parsed:
    content: str
    reasoning: str = ""
    calls: Sequence[Call] = ()


class Parser:
    """For an answer that is all content. Control tokens are left out of it."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str]) -> None:
        self.phase = Phase.CONTENT
        self.stopped = False
        self.cut_bytes = 0  # a stop string, and what its last token held after it
        self.heeds_stop = True
        self.keeps_stop = False
        self.shows_control = False
        self.may_call = False
        self._tokenizer = tokenizer
        self._stop = [text.encode() for text in stop]
        self._content = bytearray()
        self._searched_bytes = 0
        # Markers may never reach the content, so a stop string with one is sought in all that is written.
        self._marker_stop = [text.encode() for text in stop if tokenizer.spelt_marker(text)]
        self._written = bytearray()
        self._lengths = [(0, 0)]  # of that and of the content, after each token

    def feed(self, token: int) -> None:
        if self.shows_control or not self._tokenizer.is_control(token):
            self._add_content(self._tokenizer.token_bytes(token))

    def seek_marker_stop(self, token: int) -> None:
        """Follows `feed`, or stands in for it."""
        if not self._marker_stop or self.stopped or self.phase is Phase.CALLS:
            return
        self._written += self._tokenizer.token_bytes(token)
        found = self._first_stop(self._marker_stop, self._written, self._lengths[-1][0], len(self._written))
        if not found:
            self._lengths.append((len(self._written), len(self._content)))
            return
        end, start = found
        written, content = next(lengths for lengths in reversed(self._lengths) if lengths[0] <= start)
        self._content[content + start - written :] = self._written[start:end] if self.keeps_stop else b""
        self.stopped, self.cut_bytes = True, len(self._written) - (end if self.keeps_stop else start)

    def close(self) -> None:
        """The answer has ended, so nothing leads to a call any more."""
        if not self.stopped and self.phase is Phase.CONTENT:
            self._seek_stop(len(self._content))

    def result(self) -> Parsed:
        return Parsed(self._content.decode(errors="replace"))

    def settled(self) -> Parsed:
        """As much of an unfinished answer's reasoning and content as no later token can change."""
        parsed = self.result()
        # What is held back for a call has not been searched yet.
        content = parsed.content.rstrip("\ufffd").rstrip(_UNSETTLED).encode()
        held = (
            length
            for stop in self._stop
            for length in range(1, min(len(stop), len(content)) + 1)
            if stop[length - 1] == content[-1] and content.endswith(stop[:length])
        )
        content = content[: len(content) - max(held, default=0)]
        reasoning = parsed.reasoning
        if self.phase is Phase.REASONING:
            reasoning = reasoning.rstrip("\ufffd").rstrip(_UNSETTLED)
        return Parsed(content.decode(), reasoning)

    def _add_content(self, data: bytes) -> None:
        self._content += data
        lead = _BEFORE_CALL.search(self._content, max(0, len(self._content) - 3)) if self.may_call else None
        self._seek_stop(lead.start() if lead else len(self._content))

    def _seek_stop(self, until: int) -> None:
        found = self._first_stop(self._stop, self._content, self._searched_bytes, until)
        self._searched_bytes = until
        if found:
            kept = found[0] if self.keeps_stop else found[1]
            self.stopped, self.cut_bytes = True, len(self._content) - kept
            del self._content[kept:]

    def _first_stop(
        self, stops: list[bytes], text: bytearray, searched: int, until: int
    ) -> tuple[int, int] | None:
        """The end and the start of the one that completes first."""
        starts = ((stop, text.find(stop, max(0, searched - len(stop) + 1), until)) for stop in stops)
        found = [(start + len(stop), start) for stop, start in starts if start >= 0]
        return min(found) if found and self.heeds_stop else None
