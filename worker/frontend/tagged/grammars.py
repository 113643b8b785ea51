"""Grammars for a reply. A call always names an active tool and has well-formed arguments."""

from haloq.api.wire.bodies import ChatBody
from haloq.api.wire.fields import unsupported
from haloq.api.wire.messages import Function
from haloq.worker.frontend.grammar import json_rule, literal
from haloq.worker.frontend.parser import Phase
from haloq.worker.frontend.schemas import enforceable
from haloq.worker.frontend.strict_tools import property_rule, strict_schema, string_options
from haloq.worker.frontend.tagged.markup import CALL, Arguments, CallSyntax, Markup
from haloq.worker.frontend.tagged.values import is_free_text
from haloq.worker.frontend.tokenizer import Marker, Tokenizer

_NOT_IN_KEYS = "<>\n"


def reply_grammars(
    tokenizer: Tokenizer, syntax: CallSyntax | None, body: ChatBody, reasons: bool
) -> dict[Phase, str]:
    lead = r"/\n{1,2}/? " if reasons else ""  # what the models write after their reasoning
    schema = body.answer_schema
    answer = "" if schema is None else f"answer: {json_rule(enforceable(schema, 'response_format'))}\n"
    if not (syntax and body.active_tools):
        return {Phase.CONTENT: f"start: {lead}answer\n{answer}"} if answer else {}
    writer = _Writer(tokenizer, syntax)
    rules, opened = writer.rules(body), f"{writer.spell((CALL,))} calls"
    grammars = {Phase.CALLS: f"start: calls\n{rules}"}
    if body.must_call:
        grammars[Phase.CONTENT] = f"start: {lead}{opened}\n{rules}"
    elif answer:
        grammars[Phase.CONTENT] = f"start: {lead}(answer | {opened})\n{answer}{rules}"
    return grammars


class _Writer:
    def __init__(self, tokenizer: Tokenizer, syntax: CallSyntax) -> None:
        self._tokenizer, self._syntax = tokenizer, syntax

    def spell(self, markup: Markup) -> str:
        return " ".join(
            f"<[{self._tokenizer.marker_id(part)}]>" if isinstance(part, Marker) else literal(part)
            for part in markup
        )

    def rules(self, body: ChatBody) -> str:
        """`calls` is all that follows the first opening marker."""
        syntax, tools = self._syntax, body.active_tools
        more = f" ({self.spell(syntax.between_calls)} call)*" if body.parallel_tool_calls else ""
        any_tool = " | ".join(f"tool{number}" for number in range(len(tools)))
        rules = [
            f"calls: call{more}",
            f"call: {self.spell(syntax.before_name)} ({any_tool}) {self.spell(syntax.ending)}",
        ]
        for number, tool in enumerate(tools):
            name = f"tool{number}"
            rules.append(f"{name}: {self.spell((tool.name, *syntax.after_name))} {name}_arguments")
            if syntax.arguments:
                rules += self._one_by_one(f"{name}_arguments", syntax.arguments, tool)
            else:
                schema = enforceable(tool.parameters, "tools") if tool.strict else {}
                rules.append(f"{name}_arguments: {json_rule(schema | {'type': 'object'})}")
        return "\n".join(rules + (self._free_rules(syntax.arguments) if syntax.arguments else [])) + "\n"

    def _free_rules(self, arguments: Arguments) -> list[str]:
        """`text` ends at the first place where the value's ending is written."""
        ending = self.spell(arguments.after_value)
        is_marked = isinstance(arguments.after_value[0], Marker)
        return [
            f"any_argument: {self.spell(arguments.before_key)} KEY {self.spell(arguments.after_key)} text",
            f"KEY: /[^{literal(_NOT_IN_KEYS)[1:-1]}]+/",
            f"text: TEXT? {ending}" if is_marked else f"text[lazy]: TEXT? {ending}",
            "TEXT: /(?s:.+)/",
        ]

    def _one_by_one(self, name: str, arguments: Arguments, tool: Function) -> list[str]:
        """Plain strings are written raw. Any other value is JSON, where its whole schema can be enforced."""
        if not tool.strict:
            return [f"{name}: any_argument*"]
        parameters, rules, listed, ending = strict_schema(tool), [], [], self.spell(arguments.after_value)
        for index, (key, schema) in enumerate(parameters.get("properties", {}).items()):
            if not key or any(character in key for character in _NOT_IN_KEYS):
                raise unsupported(
                    "tools", f"this model cannot write the name of {tool.name}'s parameter {key!r}"
                )
            own = f"{name}_{index}"
            if is_free_text(schema):
                value = "text"
            elif options := string_options(schema):
                choices = " | ".join(literal(option) for option in options if option)
                value = f"({choices}){'?' * ('' in options)} {ending}" if choices else ending
            else:
                rules.append(f"{own}_json: {property_rule(parameters, key)}")
                value = f"{own}_json {ending}"
            rules.append(f"{own}: {self.spell((*arguments.before_key, key, *arguments.after_key))} {value}")
            listed.append(own if key in parameters.get("required", []) else f"{own}?")
        return [f"{name}: {' '.join(listed)}", *rules]
