"""Rewrites a schema as pydantic, zod or OpenAPI writes it into rules that llguidance enforces.

A rewrite may allow less than the schema does, and never more. Subschemas keep their places, for `$ref`.
"""

import json
import re
import zoneinfo
from functools import cache
from itertools import permutations
from typing import Any

from haloq.api.wire.answer_fields import Json, resolve

LARGEST_INTEGER = 2**53
MOST_UNIQUE_VALUES = 5

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_REAL_DAY = f"^({_YEAR}-(0[13-9]|1|02-[01]|02-2[0-8])|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
# With what llguidance's form lacks: it allows 29 February in any year, and a leap second in any minute.
FORMATS: dict[str, dict[str, Any]] = {
    "date": {"pattern": _REAL_DAY},
    "date-time": {"pattern": _REAL_DAY + "[0-9-]*[Tt][0-9:]{6}[0-5]"},
    "time": {"pattern": "^[0-9:]{6}[0-5]"},
    "hostname": {"maxLength": 253},
    **{name: {} for name in ("duration", "email", "ipv4", "ipv6", "uri", "uuid")},
}
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_BASE64 = {"pattern": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"}
_OTHER_FORMATS: dict[str, Json] = {
    **{name: {} for name in ("binary", "password", "path", "file-path", "directory-path")},
    **{name: {} for name in ("float", "double", "decimal", "int64", "integer", "number")},
    **{f"int{bits}": {"minimum": -(2 ** (bits - 1)), "maximum": 2 ** (bits - 1) - 1} for bits in (8, 16, 32)},
    **{f"uint{bits}": {"minimum": 0, "maximum": 2**bits - 1} for bits in (8, 16, 32)},
    **{name: {"minimum": 0} for name in ("uint", "uint64")},
    **{f"uuid{n}": {"format": "uuid", "pattern": f"^.{{14}}{n}.{{4}}[89abAB]"} for n in range(1, 9)},
    **{
        name: {"format": "uri"} for name in ("url", "iri", "uri-reference", "iri-reference", "multi-host-uri")
    },
    **{name: {"format": "email"} for name in ("idn-email", "name-email")},
    "idn-hostname": {"format": "hostname"},
    "time-delta": {"format": "duration"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "byte": _BASE64,
    "base64": _BASE64,
    "base64url": {"pattern": _BASE64["pattern"].replace("+/", "_-")},
    "fraction": {"pattern": r"^-?[0-9]+(/[1-9][0-9]*|\.[0-9]+)?$"},
    "ipv4interface": {"pattern": rf"^({_BYTE}\.){{3}}{_BYTE}(/(3[0-2]|[12]?[0-9]))?$"},
}
_KEY_FORMATS = {
    "uuid": "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
    "date": rf"^({_YEAR}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    rf"|(0[13578]|1[02])-31)|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)$",
}
# pydantic writes its own names for the bounds of a union, or of a field that has a validator.
_BOUNDS = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "multiple_of": "multipleOf",
}
# These mean more than any pattern beside them says. zod's own formats only name their pattern.
_STANDARD_FORMATS = ("regex", "json-pointer", "relative-json-pointer", "uri-template", "json-string")

_DECIMAL = "^(?!^[-+.]*$)"
# What clients put at the start of a pattern, as patterns of their own.
_EXCLUSIONS = {
    "(?!^[-+.]*$)": "[^-+.]",
    r"(?!\.)": r"^([^.]|$)",
    r"(?!.*\.\.)": r"^(\.?[^.])*\.?$",
    r"(?!\s*$)": r"\S",
}
# Texts that are ruled out at a fixed place, such as the check digits 00 of an IBAN.
_RULED_OUT = re.compile(
    r"(\^(?:(?:\[[\w-]+\]|\\d)\{\d+\}|[\w-])*+)\(\?!(\w{1,20}(?:\|\w{1,20}){0,20})\)(?![*?{+])"
)
_WORD_CHARACTER = r"(?:(?<!\\)[A-Za-z0-9]|\\[dw]|\[(?:A-Z|a-z|0-9)++\])(?:\+|\{[1-9][0-9,]*\})?"
_WORD_START = re.compile(rf"^\\b(?=(?>{_WORD_CHARACTER})(?![*?{{]))")
_WORD_END = re.compile(rf"({_WORD_CHARACTER})\\b$")
_NO_LETTER = r"[ -/:-@\n]"  # in any dialect
_LOOKAHEAD = re.compile(r"\(\?=((?:\\.|\[(?:\\.|[^\]\\])*+\]|[^\\\[()|])*+)\)(?![*?{+])")
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|[()|]")
_ZOD_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)


def in_plain_rules(schema: Json, root: Json) -> Json | bool:
    """One subschema, without those in it. What cannot be rewritten stays, to be refused."""
    if schema.get("not") in ({}, True):
        return False
    schema = dict(schema)
    for rewrite in (
        _tuple,
        _bounds,
        _format,
        _word_bounds,
        _ruled_out,
        _pattern,
        _decimal,
        _closed,
        _nullable,
    ):
        rewrite(schema)
    _names(schema, root)
    _unique(schema, root)
    return schema


def _also(schema: Json, rules: Json) -> None:
    if rules and isinstance(earlier := schema.get("allOf", []), list):
        schema["allOf"] = [*earlier, rules]


def _tuple(schema: Json) -> None:
    """Drafts before 2020 write one in another way."""
    if "prefixItems" not in schema:
        more = schema.pop("additionalItems", True)
        if isinstance(schema.get("items"), list):
            schema["prefixItems"], schema["items"] = schema["items"], more


def _bounds(schema: Json) -> None:
    named = [name for name in _BOUNDS if type(schema.get(name)) in (int, float)]
    _also(schema, {_BOUNDS[name]: schema.pop(name) for name in named})
    for bound, exclusive, sign in [("minimum", "exclusiveMinimum", -1), ("maximum", "exclusiveMaximum", 1)]:
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:  # draft 4
            schema[exclusive] = schema.pop(bound)
        for keyword in (bound, exclusive):
            if isinstance(schema.get(keyword), int | float) and sign * schema[keyword] > LARGEST_INTEGER:
                schema[keyword] = sign * LARGEST_INTEGER


def _format(schema: Json) -> None:
    parts = schema["allOf"] if isinstance(schema.get("allOf"), list) else []
    has_pattern = any(isinstance(each, dict) and "pattern" in each for each in [schema, *parts])
    if schema.get("contentEncoding") == "base64" or (has_pattern and "contentEncoding" in schema):
        _also(schema, _BASE64 if schema.pop("contentEncoding") == "base64" else {})
    if schema.get("format") == "zoneinfo":
        del schema["format"]
        _also(schema, {"enum": _time_zones()})
    if isinstance(name := schema.get("format"), str) and name not in FORMATS:
        is_of_text = schema.get("type") not in ("integer", "number", "boolean", "array", "object")
        if name in _OTHER_FORMATS or not is_of_text or (has_pattern and name not in _STANDARD_FORMATS):
            _also(schema, _OTHER_FORMATS.get(schema.pop("format"), {}))


@cache
def _time_zones() -> list[str]:
    return sorted(zoneinfo.available_timezones() - {"localtime"})


def _word_bounds(schema: Json) -> None:
    """Before or after a letter, one is the text's edge or a sign."""
    if isinstance(pattern := schema.get("pattern"), str) and not _has_outer_choice(pattern):
        pattern = _WORD_START.sub(lambda _: f"(^|{_NO_LETTER})", pattern)
        has_codes = re.search(r"\\[xuU0-9]", pattern[-40:])  # whose last digit is no letter of the text
        if not has_codes and (end := _WORD_END.search(pattern, max(0, len(pattern) - 40))):
            pattern = f"{pattern[: end.end(1)]}({_NO_LETTER}|$)"
        schema["pattern"] = pattern


def _ruled_out(schema: Json) -> None:
    pattern = schema.get("pattern")
    if isinstance(pattern, str) and (match := _RULED_OUT.match(pattern)) and not _has_outer_choice(pattern):
        schema["pattern"] = match[1] + pattern[match.end() :]
        _also(schema, {"pattern": match[1] + _begins_with_none(match[2].split("|"))})


def _begins_with_none(texts: list[str]) -> str:
    firsts = sorted({text[0] for text in texts})
    rests = {first: [text[1:] for text in texts if text[0] == first] for first in firsts}
    longer = [first + _begins_with_none(rest) for first, rest in rests.items() if all(rest)]
    return f"({'|'.join(['$', '[^' + ''.join(firsts) + ']', *longer])})"


def _pattern(schema: Json) -> None:
    """Looking ahead from the start is the same as meeting another pattern."""
    pattern = schema.get("pattern")
    if pattern == _ZOD_DURATION:
        schema["pattern"] = r"^P([0-9]+W|[0-9YMDTHS]+)$"
        _also(schema, {"format": "duration"})
    elif isinstance(pattern, str) and pattern.startswith("^(?") and not _has_outer_choice(pattern):
        at, others = 1, []
        while True:
            known = next((each for each in _EXCLUSIONS if pattern.startswith(each, at)), None)
            if not (match := _LOOKAHEAD.match(pattern, at)) and not known:
                break
            others.append({"pattern": f"^{match[1]}" if match else _EXCLUSIONS[known or ""]})
            at = match.end() if match else at + len(known or "")
        schema["pattern"] = "^" + pattern[at:]
        _also(schema, {"allOf": others} if others else {})


def _has_outer_choice(pattern: str) -> bool:
    depth = 0
    for piece in _PATTERN_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            return True
    return False


def _decimal(schema: Json) -> None:
    """pydantic lets a Decimal be a number or a text. The text's limit on digits cannot be enforced."""
    options = schema.get("anyOf")
    if isinstance(options, list) and all(isinstance(option, dict) for option in options):
        patterns = [str(option.get("pattern")) for option in options]
        if any(option.get("type") == "number" for option in options):
            schema["anyOf"] = [
                False if pattern.startswith(_DECIMAL) and "(?=" in pattern else option
                for option, pattern in zip(options, patterns, strict=True)
            ]


def _closed(schema: Json) -> None:
    if not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
        for keyword, plain in [
            ("unevaluatedProperties", "additionalProperties"),
            ("unevaluatedItems", "items"),
        ]:
            if keyword in schema:
                schema.setdefault(plain, schema.pop(keyword))


def _nullable(schema: Json) -> None:
    if not isinstance(schema.get("nullable"), bool) or not schema.pop("nullable"):
        return
    if "const" in schema and "enum" not in schema:
        schema["enum"] = [schema.pop("const")]
    if isinstance(types := schema.get("type"), str | list):
        schema["type"] = [
            *(each for each in ([types] if isinstance(types, str) else types) if each != "null"),
            "null",
        ]
    if isinstance(schema.get("enum"), list):
        schema["enum"] = [*schema["enum"], None]
    if isinstance(schema.get("anyOf"), list):
        schema["anyOf"] = [*schema["anyOf"], {"type": "null"}]
    elif inner := {
        keyword: schema.pop(keyword) for keyword in ("$ref", "allOf", "oneOf") if keyword in schema
    }:
        schema["anyOf"] = [inner, {"type": "null"}]


def _names(schema: Json, root: Json) -> None:
    if (names := _rules_of(schema.get("propertyNames"), root)) is None or names.pop(
        "type", "string"
    ) != "string":
        return
    lengths = [names.get("minLength", 0), names.get("maxLength", "")]
    if names.keys() == {"enum"} and isinstance(names["enum"], list):
        allowed = {"properties": {name: True for name in names["enum"] if isinstance(name, str)}}
    elif names.keys() == {"pattern"} and isinstance(names["pattern"], str):
        allowed = {"patternProperties": {names["pattern"]: True}}
    elif names.keys() == {"format"} and str(names["format"]) in _KEY_FORMATS:
        allowed = {"patternProperties": {_KEY_FORMATS[names["format"]]: True}}
    elif names.keys() <= {"minLength", "maxLength"} and all(
        type(each) is int or each == "" for each in lengths
    ):
        allowed = {"patternProperties": {r"^[\s\S]{{{},{}}}$".format(*lengths): True}}
    else:
        return
    del schema["propertyNames"]
    _also(schema, allowed | {"additionalProperties": False} if names else {})


def _unique(schema: Json, root: Json) -> None:
    """A grammar has no memory, so it can only list the orders of a few values."""
    if schema.get("uniqueItems") is not True or "prefixItems" in schema:
        return
    values = (_rules_of(schema.get("items"), root) or {}).get("enum")
    if schema.get("maxItems") in (0, 1):
        del schema["uniqueItems"]
    elif isinstance(values, list) and len(values) <= MOST_UNIQUE_VALUES and len(json.dumps(values)) < 1000:
        values = [value for at, value in enumerate(values) if value not in values[:at]]
        del schema["uniqueItems"]
        _also(
            schema, {"enum": [list(each) for n in range(len(values) + 1) for each in permutations(values, n)]}
        )


def _rules_of(schema: Any, root: Json) -> Json | None:
    if isinstance(schema, dict) and list(schema) == ["$ref"]:
        schema = resolve(schema["$ref"], root)
    if not isinstance(schema, dict):
        return {} if schema is True else None
    return {keyword: value for keyword, value in schema.items() if keyword not in ("title", "description")}
