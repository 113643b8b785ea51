"""Splits a DeepSeek answer into reasoning, content and tool calls. Markers count by id, never by spelling."""

import json
import re
from collections.abc import Iterator, Sequence

from haloq.worker.frontend.deepseek.markup import DSML, END_THINK
from haloq.worker.frontend.parser import Call, Parser, Phase, without_start_of
from haloq.worker.frontend.tokenizer import Tokenizer

_MARK = "\ud800"  # stands for the DSML token: decoded text never holds a surrogate
_CALL_OR_END = re.compile(f'invoke name="([^"]*)"|</{_MARK}(?: |tool_)calls>')
_PARAMETER_OR_END = re.compile(
    f'parameter name="([^"]*+)".{{0,32}}?(true|false)">(.*?)(</{_MARK}|\\Z)|</{_MARK}', re.DOTALL
)
_JSON_START = re.compile(r"[{\[]|(```(?:json)?\n)")


class DeepSeekParser(Parser):
    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str],
        phase: Phase,
        *,
        begun: bool,
        tools: bool,
        json_object: bool,
    ) -> None:
        """`begun` says that the prompt holds the start of the first phase's text."""
        super().__init__(tokenizer, stop)
        self.phase = phase
        self._begun = begun
        self._json_object = json_object
        self._end_think = tokenizer.markers.get(END_THINK.spelling)
        self._dsml = tokenizer.markers.get(DSML.spelling) if tools else None
        self._block = [bytearray()]  # the stretches between DSML tokens

    def feed(self, token: int) -> None:
        text = self._reasoning if self.phase is Phase.REASONING else self._content
        if self.phase is Phase.CALLS:
            if token == self._dsml:
                self._block.append(bytearray())
            else:
                self._block[-1] += self._tokenizer.token_bytes(token)
        elif token == self._dsml and text.endswith(b"<"):
            text[:] = text[:-1].rstrip(b"\n")
            self.phase = Phase.CALLS
        elif token != self._end_think:
            self._add_text(self._tokenizer.token_bytes(token))
        elif self.phase is Phase.REASONING:
            text[:] = text.rstrip(b"\n")
            self.phase, self._begun = Phase.CONTENT, False

    def _shown(self, content: str) -> str:
        return _json_part(content) if self._json_object else content

    def _read_calls(self, is_open: bool) -> list[Call]:
        block = _MARK.join(stretch.decode(errors="replace") for stretch in self._block)
        return list(_calls(without_start_of(f"</{_MARK}", block) if is_open else block))

    def _add_text(self, data: bytes) -> None:
        if not self._begun:
            data = data.lstrip(b"\n")
            self._begun = bool(data)
        if self.phase is Phase.REASONING:
            self._reasoning += data
        else:
            self._add_content(data)


def _calls(block: str) -> Iterator[Call]:
    """A call that was cut short keeps its unfinished arguments."""
    position = 0
    while (call := _CALL_OR_END.search(block, position)) and call[1] is not None:
        position, members, ending = call.end(), [], ""
        while not ending and (parameter := _PARAMETER_OR_END.search(block, position)):
            position = parameter.end()
            key, is_string, value, closed = parameter.groups()
            if key is None:
                ending = "}"
                continue
            if is_string == "true":
                value = _quoted(value) if closed else _quoted(value)[:-1]
            members.append(f"{_quoted(key)}: {value}")
        arguments = "{" + ", ".join(members) + ending
        yield Call(call[1].replace(_MARK, DSML.spelling), arguments.replace(_MARK, DSML.spelling))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json_part(content: str) -> str:
    """Without any words before the JSON, or a code fence around it."""
    start = _JSON_START.search(content)
    if not start:
        return ""
    return content[start.end() :].partition("\n```")[0] if start[1] else content[start.start() :]
