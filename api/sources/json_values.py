"""The requests of a JSON array, or of a file that spreads each over several lines, in flat memory."""

import json
import re
from collections.abc import Iterator
from typing import IO

from haloq.api.wire.errors import RequestError

_BLOCK_CHARACTERS = 2**16
_LOOKAHEAD = 256  # holds any start of a request, and any literal that a block's end may cut
_REMARK = r"(?://|#|```)[^\n]*+"
_BETWEEN = re.compile(rf"(?:[\s,\[\]\ufeff\x1a\x00]++|{_REMARK}(?:\n|(?<=```)))*+")
_REQUEST_START = re.compile(r'\{\s{0,200}+"(?:(?:custom_id|method|body)"|url": ?"\\?/)')
_SPREAD_START = re.compile(
    rf"(?:[\s\ufeff]++|{_REMARK})*+" r'(\[\s*+[{\]]|\{\s*+"requests"\s*+:\s*+\[|\{[ \t]*+\n\s*+")'
)


def is_spread(head: str) -> bool:
    return bool(_SPREAD_START.match(head))


class JsonValues:
    """Each value's first line, and its text or why it is no JSON. After a fault it finds the next request."""

    def __init__(self, file: IO[str], most_characters: int) -> None:
        self._file, self._most_characters = file, most_characters
        self._text, self._at, self._line = "", 0, 1
        # Whoever parses the text again judges its numbers.
        self._decoder = json.JSONDecoder(parse_int=str, parse_float=str)

    def __iter__(self) -> Iterator[tuple[int, str | RequestError]]:
        self._read_more()
        start = _SPREAD_START.match(self._text)
        is_wrapped = bool(start and "requests" in start[1])
        self._advance(start.end() - 1 if start and is_wrapped else 0)
        unclosed, is_sound = 0, True
        while True:
            between = _BETWEEN.match(self._text, self._at)
            assert between
            unclosed += between[0].count("[") - between[0].count("]")
            self._advance(between.end())
            if len(self._text) - self._at < _LOOKAHEAD and self._read_more():
                continue
            if self._at == len(self._text):
                break
            if is_wrapped and not unclosed and self._text[self._at] == "}":
                self._advance(self._at + 1)
            else:
                line, value = self._line, self._next_value()
                is_sound = isinstance(value, str)
                yield line, value
        if unclosed > 0 and is_sound:
            yield (
                self._line,
                RequestError("the array has no end: was the file cut short?", "invalid_json_line"),
            )

    def _next_value(self) -> str | RequestError:
        while True:
            code = "invalid_json_line"
            try:
                start, end = self._at, self._decoder.raw_decode(self._text, self._at)[1]
                if end - start <= self._most_characters:
                    self._advance(end)
                    return self._text[start:end]
                needs_more = True
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._at, error.pos)
                problem = f"not JSON ({error.msg.removesuffix(' at')} in line {line})"
                needs_more = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LOOKAHEAD
            except RecursionError:
                problem, needs_more = "the request is nested too deeply", False
            if needs_more and len(self._text) - self._at > self._most_characters:
                problem, code = (
                    f"the request is longer than {self._most_characters:,} characters",
                    "line_too_long",
                )
            elif needs_more and self._read_more():
                continue
            self._skip_to_next_request()
            return RequestError(f"{problem}, so all up to line {self._line} is left out", code)

    def _skip_to_next_request(self) -> None:
        self._advance(self._at + 1)
        while not (start := _REQUEST_START.search(self._text, self._at)):
            self._advance(max(self._at, len(self._text) - _LOOKAHEAD))
            if not self._read_more():
                break
        self._advance(start.start() if start else len(self._text))

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """As much again as is in hand, so that a long value is not parsed over and over."""
        more = self._file.read(max(_BLOCK_CHARACTERS, len(self._text) - self._at))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
