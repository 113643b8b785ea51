"""The chat format of DeepSeek V4.1 and V4."""

import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from decimal import Decimal
from typing import Any

from haloq.api.wire.bodies import ChatBody
from haloq.api.wire.errors import RequestError
from haloq.api.wire.fields import check_json, unsupported
from haloq.api.wire.messages import Message, ToolCall
from haloq.worker.frontend.deepseek import markup
from haloq.worker.frontend.deepseek.grammars import reply_grammars
from haloq.worker.frontend.deepseek.markup import ASSISTANT, DSML, END_THINK, SYSTEM, THINK, USER, Version
from haloq.worker.frontend.deepseek.parser import DeepSeekParser
from haloq.worker.frontend.formats import Reply, Segment, content_segments, with_closing_text
from haloq.worker.frontend.parser import Phase
from haloq.worker.frontend.template import refuse_variables
from haloq.worker.frontend.tokenizer import Marker, Tokenizer

_DEFAULT_LEVEL = 75
_LEVELS = {"none": 0, "minimal": 50, "low": 50, "max": 100, "ultra": 100}
_SYSTEM_ROLES = ("system", "developer")
_STRING_OR_SMALL_FLOAT = re.compile(r'"(?:[^"\\]|\\.)*+"|([0-9.]+)e-0([0-9])')


class DeepSeekFormat:
    def __init__(self, tokenizer: Tokenizer, version: Version) -> None:
        self._tokenizer = tokenizer
        self._version = version
        self.default_top_p = 1.0 if version.is_1017 else 0.95  # as each checkpoint's makers advise

    def render(self, body: ChatBody, submitted_at: float) -> list[Segment]:
        refuse_variables(body, known=())
        level = _think_level(body)
        given, instructions = body.messages, self._tool_instructions(body)
        if wanted_format := self._format_instruction(body):
            if body.schema_position == "last":
                given = with_closing_text(given, wanted_format)
            else:
                instructions += ["\n\n", wanted_format]
        system, messages = self._arrange(given)
        system += instructions
        segments: list[Segment] = [markup.BOS, *self._preamble(level, bool(system)), *system]

        previous, turn_start = None, self._turn_start(messages)
        for index, message in enumerate(messages):
            content = _content(message)
            lead = "\n\n" if previous in ("user", "tool") else USER
            if message.role == "assistant":
                keeps_reasoning = level > 0 and (
                    message.prefix or bool(body.active_tools) or index > turn_start
                )
                segments += self._assistant(message, keeps_reasoning)
            elif message.role == "user":
                segments += [lead, *content]
            elif message.role == "tool":
                segments += [lead, "<tool_result>", *content, "</tool_result>"]
            else:
                segments += [SYSTEM if message.role in _SYSTEM_ROLES else markup.REMINDER, *content]
            previous = message.role

        if not body.messages[-1].prefix:
            segments += [ASSISTANT, THINK if level else END_THINK]
        if _first_phase(body) is Phase.CALLS:
            segments += ["\n\n<", DSML, f"{self._version.calls}>\n"]
        return segments

    def reply(self, body: ChatBody) -> Reply:
        phase = _first_phase(body)
        last = body.messages[-1]
        begun = last.prefix and (bool(last.reasoning_content) if phase is Phase.REASONING else _says(last))
        tools, json_object = bool(body.active_tools), _wants_json_object(body)

        def new_parser() -> DeepSeekParser:
            return DeepSeekParser(
                self._tokenizer, body.stop, phase, begun=begun, tools=tools, json_object=json_object
            )

        grammars = reply_grammars(self._tokenizer, self._version, body, phase)
        closing = self._tokenizer.marker_id(END_THINK) if phase is Phase.REASONING else None
        return Reply(new_parser, grammars, closing)

    def _arrange(self, given: list[Message]) -> tuple[list[Segment], list[Message]]:
        """The opening system text, and the other messages in the order that the model expects."""
        messages: list[Message] = []
        kept = (message for message in given if message.role not in _SYSTEM_ROLES or _says(message))
        for role, group in itertools.groupby(kept, lambda message: message.role):
            run = list(group)
            if role == "tool":
                order = {call.id: index for index, call in enumerate(self._ordered_calls(messages[-1]))}
                messages += sorted(run, key=lambda result: order[result.tool_call_id or ""])
            else:
                messages += run[:1] if role == "latest_reminder" else run
        if self._version.is_v4:
            systems = [_content(message) for message in messages if message.role in _SYSTEM_ROLES]
            return _join(systems, "\n\n"), [
                message for message in messages if message.role not in _SYSTEM_ROLES
            ]
        if messages and messages[0].role in _SYSTEM_ROLES:
            return _content(messages[0]), messages[1:]
        return [], messages

    def _turn_start(self, messages: list[Message]) -> int:
        """Reasoning after this message is kept even without tools. For 1017, a tool's result ends no turn."""
        if not self._version.is_1017:
            return len(messages)
        starts = (index for index, each in enumerate(messages) if each.role in ("user", *_SYSTEM_ROLES))
        return max(starts, default=-1)

    def _preamble(self, level: int, has_system: bool) -> list[Segment]:
        if not self._version.is_v4:
            return [SYSTEM, markup.EFFORT.format(level=level)] if level else [SYSTEM] if has_system else []
        if level and level not in markup.V4_EFFORTS:
            raise unsupported("think_level", "DeepSeek V4 has only the levels 0, 50, 75 and 100")
        return [markup.V4_EFFORTS[level]] if level else []

    def _tool_instructions(self, body: ChatBody) -> list[Segment]:
        if not (tools := body.active_tools):
            return []
        before = _with_markers(markup.BEFORE_TOOLS.format(**asdict(self._version)), [DSML, THINK, END_THINK])
        schemas = (self._json(tool.model_dump(exclude={"strict"})) for tool in tools)
        return ["\n\n", *before, "\n".join(schemas), markup.AFTER_TOOLS]

    def _format_instruction(self, body: ChatBody) -> str:
        if _wants_json_object(body):
            plain = markup.BEFORE_SCHEMA + self._json({"type": "json_object"})
            return markup.V4_JSON_OBJECT if self._version.is_v4 else plain
        return "" if body.answer_schema is None else markup.BEFORE_SCHEMA + self._json(body.answer_schema)

    def _assistant(self, message: Message, keeps_reasoning: bool) -> list[Segment]:
        segments: list[Segment] = [ASSISTANT]
        if keeps_reasoning:
            segments += [THINK, *_with_markers(message.reasoning_content, markup.GROUNDING)]
            if message.prefix and not _says(message):
                return segments
        segments.append(END_THINK)
        for text in _content(message):
            segments += _with_markers(str(text), markup.GROUNDING)
        if calls := [self._call(call) for call in self._ordered_calls(message)]:
            segments += ["\n\n", *_element(self._version.calls, "", ["\n", *_join(calls, "\n"), "\n"])]
        return segments if message.prefix else [*segments, markup.EOS]

    def _ordered_calls(self, message: Message) -> list[ToolCall]:
        return (
            sorted(message.tool_calls, key=lambda call: call.id)
            if self._version.is_v4
            else message.tool_calls
        )

    def _call(self, call: ToolCall) -> list[Segment]:
        parameters = []
        for key, value in _arguments(call.function.arguments).items():
            flag, text = ("true", value) if isinstance(value, str) else ("false", self._json(value))
            parameters.append(_element(self._version.parameter, f' name="{key}" string="{flag}"', [text]))
        inside = ["\n"] if self._version.is_v4 and not parameters else ["\n", *_join(parameters, "\n"), "\n"]
        return _element(self._version.invoke, f' name="{call.qualified_name}"', inside)

    def _json(self, value: Any) -> str:
        text = json.dumps(value, ensure_ascii=False)
        return _STRING_OR_SMALL_FLOAT.sub(_as_v4_writes_it, text) if self._version.is_v4 else text


def _think_level(body: ChatBody) -> int:
    level = body.think_level
    if level is None:
        level = _LEVELS.get(body.reasoning_effort or "", _DEFAULT_LEVEL)
    if body.thinking is None:
        return level
    return 0 if body.thinking.type == "disabled" else level or _DEFAULT_LEVEL


def _first_phase(body: ChatBody) -> Phase:
    last = body.messages[-1]
    if _think_level(body) and not (last.prefix and _says(last)):
        return Phase.REASONING
    return Phase.CALLS if body.must_call else Phase.CONTENT


def _wants_json_object(body: ChatBody) -> bool:
    return body.response_format is not None and body.response_format.type == "json_object"


def _content(message: Message) -> list[Segment]:
    return content_segments(message, "\n\n")


def _says(message: Message) -> bool:
    return any(_content(message))


def _join(items: list[list[Segment]], separator: str) -> list[Segment]:
    return [segment for item in items for segment in (separator, *item)][1:]


def _element(name: str, attributes: str, inside: Sequence[Segment]) -> list[Segment]:
    return ["<", DSML, f"{name}{attributes}>", *inside, "</", DSML, f"{name}>"]


def _with_markers(text: str, markers: list[Marker]) -> list[Segment]:
    pieces = re.split(f"({'|'.join(re.escape(marker.spelling) for marker in markers)})", text)
    return [Marker(piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def _arguments(text: str) -> dict[str, Any]:
    """Arguments that are not a JSON object become one string."""
    try:
        arguments = json.loads(text)
        check_json(arguments, "arguments")
    except (ValueError, RecursionError, RequestError):
        arguments = None
    return arguments if isinstance(arguments, dict) else {"arguments": text}


def _as_v4_writes_it(match: re.Match[str]) -> str:
    """1e-05 is 0.00001, and 1e-06 is 1e-6."""
    if not match[1]:
        return match[0]
    return f"{Decimal(match[0]):f}" if match[2] == "5" else f"{match[1]}e-{match[2]}"
