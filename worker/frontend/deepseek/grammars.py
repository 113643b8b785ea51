"""Grammars for a DeepSeek reply. A call always names an active tool and has well-formed arguments."""

import json
from typing import Any
from urllib.parse import quote

from haloq.api.wire.bodies import ChatBody
from haloq.api.wire.fields import unsupported
from haloq.api.wire.messages import Function
from haloq.worker.frontend.deepseek.markup import DSML, Version
from haloq.worker.frontend.grammar import json_grammar, json_rule
from haloq.worker.frontend.parser import Phase
from haloq.worker.frontend.schemas import enforceable, pointer_step
from haloq.worker.frontend.tokenizer import Tokenizer

_STRICT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_PARAMETERS = "#/$defs/parameters"


def reply_grammars(tokenizer: Tokenizer, version: Version, body: ChatBody, first: Phase) -> dict[Phase, str]:
    schema = body.answer_schema
    if not body.active_tools:
        return {} if schema is None else {Phase.CONTENT: json_grammar(schema)}

    dsml = f"<[{tokenizer.marker_id(DSML)}]>"
    rules = _call_rules(dsml, version, body)
    if first is Phase.CALLS:  # the prompt has opened the block
        return {Phase.CALLS: f"start: invokes\n{rules}"}
    after_marker = _literal(f"{version.calls}>\n") + " invokes"
    block = f'"\\n\\n<" {dsml} {after_marker}'
    grammars = {Phase.CALLS: f"start: {after_marker}\n{rules}"}
    if body.must_call:
        grammars[Phase.CONTENT] = f"start: {block}\n{rules}"
    elif schema is not None:
        answer = json_rule(enforceable(schema, "response_format"))
        grammars[Phase.CONTENT] = f"start: answer | {block}\nanswer: {answer}\n{rules}"
    return grammars


def _call_rules(dsml: str, version: Version, body: ChatBody) -> str:
    """`invokes` is all that follows the line that opens the block."""
    tools = body.active_tools
    end_invoke, end_parameter = (
        dsml + " " + _literal(f"{tag}>\n") for tag in (version.invoke, version.parameter)
    )
    before_key = _literal(f'{version.parameter} name="')
    any_tool = " | ".join(f"tool{number}" for number in range(len(tools)))
    repeated = "+" if body.parallel_tool_calls else ""
    rules = [
        f'invokes: invoke{repeated} "</" {dsml} {_literal(version.calls + ">")}',
        f'invoke: "<" {dsml} ({any_tool}) "</" {end_invoke}',
        f'any_parameter: "<" {dsml} KEY (text | json) {end_parameter}',
        rf'KEY: {before_key} /[^"\n]+/ "\" string=\""',
        r'text: "true\">" TEXT',
        r'TEXT: /(?s:.*)/ "</"',
        r'json: "false\">" any_json "</"',
        f"any_json: {json_rule({})}",
    ]
    for number, tool in enumerate(tools):
        parameters = [] if tool.strict else ["any_parameter*"]
        schema = _strict_schema(tool) if tool.strict else {}
        for index, key in enumerate(schema.get("properties", {})):
            name = f"tool{number}_{index}"
            before_value = _literal(f'{version.parameter} name="{key}" string="')
            rules.append(f'{name}: "<" {dsml} {before_value} {name}_value {end_parameter}')
            rules += _value_rules(f"{name}_value", schema, key)
            parameters.append(name if key in schema.get("required", []) else f"{name}?")
        opening = _literal(f'{version.invoke} name="{tool.name}">\n')
        rules.append(rf'tool{number}: {opening} {" ".join(parameters)} "\n"?')
    return "\n".join(rules) + "\n"


def _strict_schema(tool: Function) -> dict[str, Any]:
    schema = enforceable(tool.parameters, "tools", _PARAMETERS)
    if others := sorted(schema.keys() - _STRICT_KEYWORDS):
        raise unsupported("tools", f"{others[0]} cannot be enforced at the top of {tool.name}'s parameters")
    keys, required = list(schema.get("properties", {})), schema.get("required", [])
    if not isinstance(required, list) or any(key not in keys for key in required):
        raise unsupported("tools", f"required must list only properties of the strict tool {tool.name}")
    if any('"' in key for key in keys):
        raise unsupported("tools", f"a parameter of {tool.name} has a quotation mark in its name")
    return schema


def _value_rules(name: str, parameters: dict[str, Any], key: str) -> list[str]:
    """Plain strings are written raw. Any other value is JSON, where its whole schema can be enforced."""
    schema = parameters["properties"][key]
    if schema == {"type": "string"}:
        return [f"{name}: text"]
    options = schema.get("enum") if isinstance(schema, dict) else None
    is_choice = isinstance(options, list) and schema in (
        {"enum": options},
        {"type": "string", "enum": options},
    )
    if is_choice and options and all(isinstance(option, str) for option in options):
        return [f"{name}: " + " | ".join(_literal(f'true">{option}</') for option in options)]
    place = f"{_PARAMETERS}/properties/{quote(pointer_step(key))}"
    value = json_rule({"$ref": place, "$defs": {"parameters": parameters}})
    return [rf'{name}: "false\">" {name}_json "</"', f"{name}_json: {value}"]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
