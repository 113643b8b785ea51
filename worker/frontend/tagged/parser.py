"""Splits an answer into reasoning, content and tool calls. Markers count by id, never by spelling."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from haloq.api.wire.messages import Function
from haloq.worker.frontend.parser import Call, Parser, Phase, without_start_of
from haloq.worker.frontend.tagged.markup import CALL, END_THINK, MARKERS, Arguments, CallSyntax, Markup
from haloq.worker.frontend.tagged.values import as_json, is_plain_from_the_start
from haloq.worker.frontend.tokenizer import Marker, Tokenizer

# Decoded text never holds a surrogate.
_STAND_INS = {marker: chr(0xD800 + index) for index, marker in enumerate(MARKERS)}
_SPELLINGS = {ord(stand_in): marker.spelling for marker, stand_in in _STAND_INS.items()}
_NAME = re.compile(r"[\w:-]*")


class TaggedParser(Parser):
    """Calls are written under a grammar, so they are as the syntax says, though the last may be cut short."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str],
        syntax: CallSyntax | None,
        tools: Sequence[Function],
        *,
        reasons: bool,
        begun: bool,
    ) -> None:
        """`begun` says that the prompt holds the start of the reasoning."""
        super().__init__(tokenizer, stop)
        self.phase = Phase.REASONING if reasons else Phase.CONTENT
        self._syntax, self._tools = syntax, {tool.name: tool for tool in tools}
        self._markers = {tokenizer.markers.get(marker.spelling): marker for marker in MARKERS}
        self._skips_newlines = reasons and not begun
        self._calls: list[bytearray | Marker] = []

    def feed(self, token: int) -> None:
        marker, data = self._markers.get(token), self._tokenizer.token_bytes(token)
        text = self._reasoning if self.phase is Phase.REASONING else self._content
        if self.phase is Phase.CALLS and not marker:
            assert isinstance(self._calls[-1], bytearray)
            self._calls[-1] += data
        elif marker and (self.phase is Phase.CALLS or (marker == CALL and self._tools)):
            text[:] = text.rstrip(b"\n")
            self._calls += [marker, bytearray()]
            self.phase = Phase.CALLS
        elif marker == END_THINK and self.phase is Phase.REASONING:
            text[:] = text.rstrip(b"\n")
            self.phase, self._skips_newlines = Phase.CONTENT, True
        elif self.shows_control or not self._tokenizer.is_control(token):
            self._add_text(data)

    def _read_calls(self, is_open: bool) -> list[Call]:
        written = "".join(
            _STAND_INS[part] if isinstance(part, Marker) else part.decode(errors="replace")
            for part in self._calls
        )
        texts = written.split(_STAND_INS[CALL])[1:]
        calls = (self._read_call(text, is_open and at == len(texts)) for at, text in enumerate(texts, 1))
        # A marker within a value is part of that value.
        return [Call(call.name, call.arguments.translate(_SPELLINGS)) for call in calls if call]

    def _add_text(self, data: bytes) -> None:
        if self._skips_newlines:
            data = data.lstrip(b"\n")
            self._skips_newlines = not data
        if self.phase is Phase.REASONING:
            self._reasoning += data
        else:
            self._add_content(data)

    def _read_call(self, text: str, is_open: bool) -> Call | None:
        """None until its name is whole. One that was cut short keeps its unfinished arguments."""
        syntax = self._syntax
        assert syntax
        text = text.removeprefix(_text_of(syntax.before_name))
        name = _NAME.findall(text)[0]
        if name == text or name not in self._tools:
            return None
        text, after_name = text[len(name) :], _text_of(syntax.after_name)
        text = text[len(after_name) :] if text.startswith(after_name) else ""
        text, finished, _ = text.partition(_text_of(syntax.ending))
        is_open = is_open and not finished
        if not syntax.arguments:
            text = without_start_of(_text_of(syntax.ending), text) if is_open else text
            with suppress(ValueError, RecursionError):  # it may have been cut short within its ending
                text = text[: json.JSONDecoder().raw_decode(text)[1]]
            return Call(name, text)
        members = ", ".join(_members(self._tools[name], syntax.arguments, text, is_open))
        return Call(name, "{" + members + "}" * bool(finished))


def _members(tool: Function, arguments: Arguments, text: str, is_open: bool) -> Iterator[str]:
    before_key, after_key, after_value = map(_text_of, arguments)
    while text.startswith(before_key):
        key, has_value, text = text[len(before_key) :].partition(after_key)
        value, finished, text = text.partition(after_value)
        if has_value:
            if is_open and not finished:
                value = without_start_of(after_value, value)
                if not is_plain_from_the_start(tool, key, value):
                    return
            value = value.rstrip("".join(_STAND_INS.values()))  # an ending that was cut short
            yield f"{json.dumps(key, ensure_ascii=False)}: {as_json(tool, key, value, bool(finished))}"


def _text_of(markup: Markup) -> str:
    return "".join(_STAND_INS[part] if isinstance(part, Marker) else part for part in markup)
