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
        self._reasoning, self._content = bytearray(), bytearray()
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
        self._content[self._content_before(start) :] = self._written[start:end] if self.keeps_stop else b""
        self.stopped, self.cut_bytes = True, len(self._written) - (end if self.keeps_stop else start)

    def close(self) -> None:
        """The answer has ended, so nothing leads to a call any more."""
        if not self.stopped and self.phase is Phase.CONTENT:
            self._seek_stop(len(self._content))

    def result(self) -> Parsed:
        content, reasoning = (text.decode(errors="replace") for text in (self._content, self._reasoning))
        return Parsed(self._shown(content), reasoning, self._read_calls(is_open=False))

    def settled(self) -> Parsed:
        """As much of an unfinished answer as no later token can change."""
        reasoning = self._reasoning.decode(errors="replace")
        if self.phase is Phase.REASONING:
            return Parsed("", reasoning.rstrip("\ufffd").rstrip(_UNSETTLED))
        if self.phase is Phase.CALLS:
            content = self._content.decode(errors="replace")
            return Parsed(self._shown(content), reasoning, self._read_calls(is_open=True))
        kept = self._content[: len(self._content) - self._open_content_bytes()].decode(errors="replace")
        return Parsed(self._shown(kept).rstrip("\ufffd").rstrip(_UNSETTLED), reasoning)

    @property
    def open_bytes(self) -> int:
        """How much of the end of an unfinished answer a stop string may yet take."""
        if self.phase is Phase.CALLS:
            return 0
        return max(self._open_content_bytes(), _begun(self._marker_stop, self._written))

    def _shown(self, content: str) -> str:
        return content

    def _read_calls(self, is_open: bool) -> list[Call]:
        """If more may be written, the last one's arguments have only what is sure to stay."""
        return []

    def _open_content_bytes(self) -> int:
        # What is held back for a call has not been searched yet.
        content = self._content.rstrip(_UNSETTLED.encode())
        sure = len(content) - _begun(self._stop, content)
        if begun := _begun(self._marker_stop, self._written):
            sure = min(sure, self._content_before(len(self._written) - begun))
        return len(self._content) - sure

    def _content_before(self, written_bytes: int) -> int:
        written, content = next(lengths for lengths in reversed(self._lengths) if lengths[0] <= written_bytes)
        return content + written_bytes - written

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


def without_start_of(ending: str, text: str) -> str:
    """An unfinished text, less what may prove to be part of a character, or of its ending."""
    text = text.rstrip("\ufffd")
    begun = (length for length in range(1, len(ending)) if text.endswith(ending[:length]))
    return text[: len(text) - max(begun, default=0)]


def _begun(stops: Sequence[bytes], text: bytearray) -> int:
    """The length of the longest start of a stop string with which the text ends."""
    lengths = (
        length
        for stop in stops
        for length in range(1, min(len(stop), len(text)) + 1)
        if stop[length - 1] == text[-1] and text.endswith(stop[:length])
    )
    return max(lengths, default=0)
