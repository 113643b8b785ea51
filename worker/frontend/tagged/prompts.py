"""The format itself. What a model can do is read from its template, since one architecture has many."""

import itertools
import json
import re
from contextlib import suppress
from functools import cached_property
from typing import Any

from haloq.api.wire.bodies import ChatBody
from haloq.api.wire.errors import RequestError
from haloq.api.wire.fields import invalid, unsupported
from haloq.api.wire.messages import Message, Part, ToolCall
from haloq.worker.frontend.formats import Reply
from haloq.worker.frontend.strict_tools import strict_schema
from haloq.worker.frontend.tagged.grammars import reply_grammars
from haloq.worker.frontend.tagged.markup import CALL, CALL_SYNTAXES, END_THINK, THINK, CallSyntax
from haloq.worker.frontend.tagged.parser import TaggedParser
from haloq.worker.frontend.template import TemplateFormat, refuse_reminders, refuse_thinking, refuse_tools

# On the scale of `think_level`.
_EFFORTS = {"minimal": 25, "low": 50, "medium": 62, "high": 75, "xhigh": 87, "max": 100, "ultra": 101}
_OPEN_REASONING = (THINK.spelling, THINK.spelling + "\n")


class TaggedFormat(TemplateFormat):
    def reply(self, body: ChatBody) -> Reply:
        last, tools = body.messages[-1], body.active_tools
        if self._syntax and self._syntax.arguments:
            tools = [
                each.model_copy(update={"parameters": strict_schema(each)}) if each.strict else each
                for each in tools
            ]
        reasons = self._thinks(body) and not (last.prefix and _says(last))
        begun = last.prefix and bool(last.reasoning_content)
        return Reply(
            lambda: TaggedParser(
                self._tokenizer, body.stop, self._syntax, tools, reasons=reasons, begun=begun
            ),
            reply_grammars(self._tokenizer, self._syntax, body, reasons),
            self._tokenizer.marker_id(END_THINK) if reasons else None,
        )

    @cached_property
    def _syntax(self) -> CallSyntax | None:
        source, known = self._source.replace('\\"', '"'), self._tokenizer.markers
        found = next(
            (each for each in CALL_SYNTAXES if each.sign in source and CALL.spelling in source), None
        )
        return found if found and all(marker.spelling in known for marker in found.markers) else None

    @cached_property
    def _can_think(self) -> bool:
        """If the template opens the reasoning, or has a switch for it."""
        if {THINK.spelling, END_THINK.spelling} <= self._tokenizer.markers.keys():
            with suppress(RequestError):  # each request will hear of it
                question = [Message(role="user", content=[Part(type="text", text="?")])]
                on, off = (self._run_template(question, 0, enable_thinking=flag) for flag in (True, False))
                return on != off or on.endswith(_OPEN_REASONING)
        return False

    def _thinks(self, body: ChatBody) -> bool:
        if body.thinking:
            return self._can_think and body.thinking.type == "enabled"
        return self._can_think and body.reasoning_effort != "none" and body.think_level != 0

    def _refuse_what_it_lacks(self, body: ChatBody) -> None:
        refuse_reminders(body)
        if not self._syntax:
            refuse_tools(body)
        if not self._can_think:
            refuse_thinking(body)
        for index, message in enumerate(body.messages):
            if any(part.image_url for part in message.content):
                raise unsupported(
                    f"messages[{index}].content", "haloq runs this model on text only, without images"
                )

    def _prompt_text(self, body: ChatBody, history: list[Message], submitted_at: float) -> str:
        thinks, last = self._thinks(body), body.messages[-1]
        tools = [
            {"type": "function", "function": each.model_dump(exclude_unset=True)}
            for each in body.active_tools
        ]
        variables = {"tools": self._disarm_all(tools) or None, "enable_thinking": thinks}
        variables |= self._own_variables(body)
        text = self._run_template(
            _arranged(history), submitted_at, **variables, **self._effort(body) if thinks else {}
        )
        if thinks and not text.endswith(_OPEN_REASONING):
            text += THINK.spelling + "\n"  # the model would write this, but its budget counts from here
        if not (self._can_think and text.endswith(_OPEN_REASONING)):
            return text
        reasoning = self._disarm(last.reasoning_content) if thinks and last.prefix else ""
        if thinks and not (last.prefix and _says(last)):
            return text + reasoning
        return (
            text + reasoning + (f"\n{END_THINK.spelling}\n\n" if text.endswith("\n") else END_THINK.spelling)
        )

    def _effort(self, body: ChatBody) -> dict[str, str]:
        """The nearest to what was asked for, of those that the template spells."""
        asked = body.think_level or _EFFORTS.get(body.reasoning_effort or "")
        known = [name for name in _EFFORTS if re.search(f"""['"]{name}['"]""", self._source)]
        if not (asked and known and "reasoning_effort" in self._source):
            return {}
        # Of two that are about as near, the higher.
        return {"reasoning_effort": min(reversed(known), key=lambda name: abs(_EFFORTS[name] - asked) // 2)}

    def _template_message(self, message: Message) -> dict[str, Any]:
        fields = super()._template_message(message)
        if message.tool_calls:
            fields["tool_calls"] = self._disarm_all([_past_call(call) for call in message.tool_calls])
        if message.tool_call_id is not None:
            fields["tool_call_id"] = self._disarm(message.tool_call_id)
        return fields


def _arranged(given: list[Message]) -> list[Message]:
    """Templates take one opening system message, and know a result only by its place."""
    count = len(list(itertools.takewhile(lambda message: message.role in ("system", "developer"), given)))
    messages = given[:1] if count else []
    if count > 1:
        text = "\n\n".join("\n".join(part.text or "" for part in each.content) for each in given[:count])
        messages = [Message(role="system", content=[Part(type="text", text=text)])]
    for role, run in itertools.groupby(given[count:], lambda message: message.role):
        order = (
            {call.id: index for index, call in enumerate(messages[-1].tool_calls)} if role == "tool" else {}
        )
        messages += sorted(run, key=lambda result: order.get(result.tool_call_id or "", 0))
    return messages


def _past_call(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = json.loads(call.function.arguments.strip() or "{}")
        json.dumps(arguments, ensure_ascii=False).encode()  # finds a lone surrogate
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise invalid("messages", f"the arguments of the tool call {call.id[:80]!r} are not a JSON object")
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.qualified_name, "arguments": arguments},
    }


def _says(message: Message) -> bool:
    return any(part.text for part in message.content)
