"""A tool with parameters of every type, and its call as each family writes it."""

import json

from haloq.worker.frontend.deepseek.markup import DSML
from haloq.worker.frontend.tagged.markup import CALL, END_CALL
from haloq.worker.frontend.tokenizer import Marker

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "zip": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"enum": ["C", "Celsius", "1"]},
        "note": {"type": ["string", "null"]},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "hours": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["days", "unit", "code"],
    "additionalProperties": False,
}
ARGUMENTS = {
    "city": 'Zoë\'s "<b>"\n\nend\n',
    "zip": "123",
    "days": 3,
    "unit": "1",
    "note": None,
    "hours": [True],
}


def tool(name="weather", **fields):
    return {"type": "function", "function": {"name": name, "parameters": PARAMETERS, **fields}}


def written_call(architecture, name, arguments):
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    if architecture == "deepseek41":
        segments = ["\n\n<", DSML, " calls>\n<", DSML, f' invoke name="{name}">\n']
        for key, value in values.items():
            is_string = json.dumps(isinstance(arguments[key], str))
            segments += [
                "<",
                DSML,
                f' parameter name="{key}" string="{is_string}">{value}</',
                DSML,
                " parameter>\n",
            ]
        return [*segments, "</", DSML, " invoke>\n</", DSML, " calls>"]
    if architecture == "qwen3":
        return [
            CALL,
            f'\n{{"name": "{name}", "arguments": {json.dumps(arguments, ensure_ascii=False)}}}\n',
            END_CALL,
        ]
    if architecture == "qwen35":
        listed = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
        return [CALL, f"\n<function={name}>\n{listed}</function>\n", END_CALL]
    tags = [Marker(f"<{end}arg_{part}>") for part in ("key", "value") for end in ("", "/")]
    listed = [
        each for key, value in values.items() for each in (tags[0], key, tags[1], tags[2], value, tags[3])
    ]
    return [CALL, name, *listed, END_CALL]
