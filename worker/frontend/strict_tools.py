"""Strict tools in formats that write a call's arguments one by one."""

import json
from typing import Any
from urllib.parse import quote

from haloq.api.wire.fields import unsupported
from haloq.api.wire.messages import Function
from haloq.worker.frontend.grammar import json_rule
from haloq.worker.frontend.schemas import enforceable, pointer_step

_STRICT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_PARAMETERS = "#/$defs/parameters"
_MOST_COPIED_CHARACTERS = 4_000_000  # the rule of a property with a $ref holds the whole schema


def strict_schema(tool: Function) -> dict[str, Any]:
    schema = enforceable(tool.parameters, "tools", _PARAMETERS)
    if others := sorted(schema.keys() - _STRICT_KEYWORDS):
        raise unsupported("tools", f"{others[0]} cannot be enforced at the top of {tool.name}'s parameters")
    keys, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(required, list) or any(not isinstance(key, str) or key not in keys for key in required):
        raise unsupported("tools", f"required must list only properties of the strict tool {tool.name}")
    if any('"' in key for key in keys):
        raise unsupported("tools", f"a parameter of {tool.name} has a quotation mark in its name")
    if sum(map(_refers, keys.values())) * len(json.dumps(schema)) > _MOST_COPIED_CHARACTERS:
        raise unsupported("tools", f"too many parameters of {tool.name} hold a $ref for a schema of its size")
    return schema


def string_options(schema: Any) -> list[str]:
    """If the schema is no more than a choice among strings."""
    options = schema.get("enum") if isinstance(schema, dict) else None
    is_choice = schema in ({"enum": options}, {"type": "string", "enum": options})
    return (
        options
        if isinstance(options, list) and is_choice and all(isinstance(each, str) for each in options)
        else []
    )


def property_rule(parameters: dict[str, Any], key: str) -> str:
    """JSON that meets one property of a `strict_schema`."""
    place = f"{_PARAMETERS}/properties/{quote(pointer_step(key))}"
    own = parameters["properties"][key]
    needed = parameters if _refers(own) else {"properties": {key: own}}
    return json_rule({"$ref": place, "$defs": {"parameters": needed}})


def _refers(schema: Any) -> bool:
    return '"$ref"' in json.dumps(schema)
