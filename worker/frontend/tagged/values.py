"""An argument's value comes with no sign of its type, so the tool's schema says how to read it."""

import json
import re
from itertools import islice
from typing import Any

from haloq.api.wire.messages import Function
from haloq.worker.frontend.strict_tools import string_options

# Qwen's template writes past calls with Python's words, and its models copy that.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_JSON_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MAY_BE_JSON = re.compile(r"[-0-9{\[]|\w{0,5}\Z")  # other than a string. The words have up to five letters
_MOST_STEPS = 200  # through references and branches, which may go round in circles


def is_free_text(schema: Any) -> bool:
    """Whether any text meets a strict tool's property."""
    text, null = {"type": "string"}, {"type": "null"}
    either = (
        {"type": ["string", "null"]},
        {"type": ["null", "string"]},
        {"anyOf": [text, null]},
        {"anyOf": [null, text]},
    )
    return schema in (text, *either)


def as_json(tool: Function, key: str, written: str, finished: bool) -> str:
    """A strict tool has its `strict_schema` as parameters. A value that was cut short stays unfinished."""
    if (types := _types_of_parameter(tool, key)) is None:
        return written
    quoted = json.dumps(written, ensure_ascii=False)
    if not finished:
        return quoted[:-1] if "string" in types or not types else written
    plain = _PYTHON_WORDS.get(written.strip(), written.strip())
    try:
        json.dumps(value := json.loads(plain), allow_nan=False)
    except (ValueError, RecursionError):
        return quoted
    found = _type_of(value)
    fits = found in types or (found == "integer" and "number" in types) or "string" not in types
    return plain if fits and found != "string" else quoted


def is_plain_from_the_start(tool: Function, key: str, begun: str) -> bool:
    """Whether the JSON of a value that has begun like this will only grow, whatever follows."""
    types = _types_of_parameter(tool, key)
    if types is None or types == {"string"}:
        return True
    return (not types or "string" in types) and not _MAY_BE_JSON.match(begun.strip())


def _types_of_parameter(tool: Function, key: str) -> set[str] | None:
    """`None` if the grammar has it written as JSON."""
    properties = tool.parameters.get("properties")
    schema = properties.get(key) if isinstance(properties, dict) else None
    if tool.strict and not is_free_text(schema) and not string_options(schema):
        return None
    return _types(schema, tool.parameters)


def _types(schema: Any, root: dict[str, Any]) -> set[str]:
    """Those that the schema names. None if it leaves the type open."""
    types, waiting = set(), [schema]
    for each in islice(waiting, _MOST_STEPS):
        match each:
            case {"type": str(name)}:
                types.add(name)
            case {"type": list(names)}:
                types.update(map(str, names))
            case {"enum": list(options)}:
                types.update(map(_type_of, options))
            case {"const": value}:
                types.add(_type_of(value))
            case {"anyOf": list(branches)} | {"oneOf": list(branches)} | {"allOf": list(branches)}:
                waiting += branches
            case {"$ref": str(reference)}:
                target: Any = root
                for step in reference.split("/")[1:]:
                    target = target.get(step) if isinstance(target, dict) else None
                waiting.append(target)
    return types


def _type_of(value: Any) -> str:
    return _JSON_TYPES.get(type(value), "string")
