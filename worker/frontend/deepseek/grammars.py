"""Grammars for a DeepSeek reply. A call always names an active tool and has well-formed arguments."""

from typing import Any

from haloq.api.wire.bodies import ChatBody
from haloq.worker.frontend.deepseek.markup import DSML, Version
from haloq.worker.frontend.grammar import json_grammar, json_rule, literal
from haloq.worker.frontend.parser import Phase
from haloq.worker.frontend.schemas import enforceable
from haloq.worker.frontend.strict_tools import property_rule, strict_schema, string_options
from haloq.worker.frontend.tokenizer import Tokenizer


def reply_grammars(tokenizer: Tokenizer, version: Version, body: ChatBody, first: Phase) -> dict[Phase, str]:
    schema = body.answer_schema
    if not body.active_tools:
        return {} if schema is None else {Phase.CONTENT: json_grammar(schema)}

    dsml = f"<[{tokenizer.marker_id(DSML)}]>"
    rules = _call_rules(dsml, version, body)
    if first is Phase.CALLS:  # the prompt has opened the block
        return {Phase.CALLS: f"start: invokes\n{rules}"}
    after_marker = literal(f"{version.calls}>\n") + " invokes"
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
        dsml + " " + literal(f"{tag}>\n") for tag in (version.invoke, version.parameter)
    )
    before_key = literal(f'{version.parameter} name="')
    any_tool = " | ".join(f"tool{number}" for number in range(len(tools)))
    repeated = "+" if body.parallel_tool_calls else ""
    rules = [
        f'invokes: invoke{repeated} "</" {dsml} {literal(version.calls + ">")}',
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
        schema = strict_schema(tool) if tool.strict else {}
        for index, key in enumerate(schema.get("properties", {})):
            name = f"tool{number}_{index}"
            before_value = literal(f'{version.parameter} name="{key}" string="')
            rules.append(f'{name}: "<" {dsml} {before_value} {name}_value {end_parameter}')
            rules += _value_rules(f"{name}_value", schema, key)
            parameters.append(name if key in schema.get("required", []) else f"{name}?")
        opening = literal(f'{version.invoke} name="{tool.name}">\n')
        rules.append(rf'tool{number}: {opening} {" ".join(parameters)} "\n"?')
    return "\n".join(rules) + "\n"


def _value_rules(name: str, parameters: dict[str, Any], key: str) -> list[str]:
    """Plain strings are written raw. Any other value is JSON, where its whole schema can be enforced."""
    schema = parameters["properties"][key]
    if schema == {"type": "string"}:
        return [f"{name}: text"]
    if options := string_options(schema):
        return [f"{name}: " + " | ".join(literal(f'true">{option}</') for option in options)]
    return [rf'{name}: "false\">" {name}_json "</"', f"{name}_json: {property_rule(parameters, key)}"]
