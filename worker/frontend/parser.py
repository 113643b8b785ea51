"""Reads an answer token by token, so that a stop string ends it at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from haloq.worker.frontend.tokenizer import Tokenizer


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
        self.cut_bytes = 0  # a stop string, and what its last token held after it
        self._tokenizer = tokenizer
        self._stop = [text.encode() for text in stop]
        self._content = bytearray()

    @property
    def stopped(self) -> bool:
        return self.cut_bytes > 0

    def feed(self, token: int) -> None:
        if not self._tokenizer.is_control(token):
            self._add_content(self._tokenizer.token_bytes(token))

    def result(self) -> Parsed:
        return Parsed(self._content.decode(errors="replace"))

    def _add_content(self, data: bytes) -> None:
        searched = len(self._content)
        self._content += data
        matches = []
        for stop in self._stop:
            if (start := self._content.find(stop, max(0, searched - len(stop) + 1))) >= 0:
                matches.append((start + len(stop), start))
        if matches:
            _, start = min(matches)  # the one that completes first
            self.cut_bytes = len(self._content) - start
            del self._content[start:]
