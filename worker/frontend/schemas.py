"""Passes on a JSON schema only if llguidance will enforce every rule in it.

llguidance ignores keywords that it does not know, or that an old `$schema` does not have, reads numbers as
doubles, lets unlisted keys repeat and takes some formats loosely. Each is closed or refused here.
"""

import json
from typing import Any
from urllib.parse import unquote

from haloq.api.wire.fields import invalid, unsupported

MAX_SCHEMA_CHARACTERS = 250_000
MAX_SUBSCHEMAS = 5_000
# llguidance follows references by recursion, and overflows an 8 MiB stack at about 1,800 levels.
MAX_REFERENCED_LEVELS = 800
_MAX_PLACE_CHARACTERS = 4_000

_NOTES = {
    *("$comment", "$schema", "default", "deprecated", "description", "discriminator", "example", "examples"),
    *("readOnly", "title", "writeOnly"),
}
_ONE_SCHEMA = {"items", "additionalProperties"}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SCHEMA_MAPS = {"$defs", "definitions", "properties", "patternProperties"}
_VALUES = {
    *("$ref", "const", "enum", "type", "required", "minProperties", "maxProperties", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_REAL_DAY = f"^({_YEAR}-(0[13-9]|1|02-[01]|02-2[0-8])|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
# With what llguidance's form lacks: it allows 29 February in any year, and a leap second in any minute.
_FORMATS: dict[str, dict[str, Any]] = {
    "date": {"pattern": _REAL_DAY},
    "date-time": {"pattern": _REAL_DAY + "[0-9-]*[Tt][0-9:]{6}[0-5]"},
    "time": {"pattern": "^[0-9:]{6}[0-5]"},
    "hostname": {"maxLength": 253},
    **{name: {} for name in ("duration", "email", "ipv4", "ipv6", "uri", "uuid")},
}


def enforceable(schema: dict[str, Any], field: str, root: str = "#") -> dict[str, Any]:
    """The schema's rules without its notes, for use at the place `root`. Raises `RequestError`."""
    if (size := len(json.dumps(schema, ensure_ascii=False))) > MAX_SCHEMA_CHARACTERS:
        raise invalid(field, f"the schema has {size} characters; the limit is {MAX_SCHEMA_CHARACTERS}")
    reader = _Reader(field, root)
    rules: dict[str, Any] = reader.read(schema, "#")
    for reference in reader.references:
        if unquote(reference) not in reader.levels:
            raise unsupported(field, f"$ref {reference[:80]!r} must point to a schema within this one")
    if sum(reader.levels[unquote(reference)] for reference in reader.references) > MAX_REFERENCED_LEVELS:
        raise invalid(field, f"the targets of $ref are over {MAX_REFERENCED_LEVELS} levels deep, added up")
    reader.open_tagged_unions()
    return rules


def pointer_step(name: str) -> str:
    return name.replace("~", "~0").replace("/", "~1")


class _Reader:
    def __init__(self, field: str, root: str) -> None:
        self.levels: dict[str, int] = {}  # how deep the subschema at each place is
        self.references: dict[str, None] = {}
        self._field = field
        self._root = root
        self._open: list[str] = []
        self._rules: dict[str, dict[str, Any]] = {}

    def read(self, schema: Any, place: str) -> Any:
        if len(place) > _MAX_PLACE_CHARACTERS:
            raise invalid(self._field, f"the names on a path have over {_MAX_PLACE_CHARACTERS} characters")
        self._open.append(place)
        for levels, outer in enumerate(reversed(self._open), 1):
            self.levels[outer] = max(levels, self.levels.get(outer, 0))
        if len(self.levels) > MAX_SUBSCHEMAS:
            raise invalid(self._field, f"the schema has more than {MAX_SUBSCHEMAS} subschemas")
        rules = schema if isinstance(schema, bool) else self._read_rules(schema, place)
        self._open.pop()
        return rules

    def open_tagged_unions(self) -> None:
        """llguidance takes a `oneOf` only if no options overlap, but does not look behind a `$ref`."""
        for rules in self._rules.values():
            if rules.get("oneOf") and "anyOf" not in rules:
                tags = [self._tags(option) for option in rules["oneOf"]]
                shared = [name for name in tags[0] if all(name in others for others in tags)]
                if any(len({each[name] for each in tags}) == len(tags) for name in shared):
                    rules["anyOf"] = rules.pop("oneOf")

    def _tags(self, option: Any) -> dict[str, str]:
        """The required properties of a referenced object that have one possible text."""
        if not isinstance(option, dict) or "$ref" not in option:
            return {}
        target = self._rules.get("#" + unquote(option["$ref"].removeprefix(self._root)), {})
        if target.get("type") != "object" or not isinstance(target.get("required"), list):
            return {}
        return {
            name: rules["const"]
            for name, rules in target.get("properties", {}).items()
            if name in target["required"] and isinstance(rules, dict) and isinstance(rules.get("const"), str)
        }

    def _read_rules(self, schema: Any, place: str) -> dict[str, Any]:
        if not isinstance(schema, dict):
            raise invalid(self._field, f"{place} should be a schema: an object, true or false")
        rules = {
            keyword: self._read_rule(keyword, value, place)
            for keyword, value in _with_prefix_items(schema).items()
            if not _is_note(keyword, value, place)
        }
        required = rules.get("required")
        least = rules.get("minProperties", 0)
        if isinstance(least, int | float) and least > max(1, len(required) if type(required) is list else 0):
            raise self._refusal("minProperties above the number of required properties", place)
        if extra := _FORMATS.get(rules.get("format", "")):
            rules["allOf"] = [*rules.get("allOf", []), extra]
        self._rules[place] = rules
        return rules

    def _read_rule(self, keyword: str, value: Any, place: str) -> Any:
        here = f"{place}/{keyword}"
        if keyword in _ONE_SCHEMA:
            return self.read(value, here)
        if keyword in _SCHEMA_LISTS:
            self._require(value, list, "a list", here)
            return [self.read(item, f"{here}/{index}") for index, item in enumerate(value)]
        if keyword in _SCHEMA_MAPS:
            self._require(value, dict, "an object", here)
            return {name: self.read(item, f"{here}/{pointer_step(name)}") for name, item in value.items()}
        if keyword not in _VALUES:
            raise self._refusal(f"the keyword {keyword[:80]}", place)
        if keyword in ("$ref", "format"):
            self._require(value, str, "a string", here)
        if keyword == "format" and value not in _FORMATS:
            raise self._refusal(f"the format {value[:80]}", place)
        if _holds_huge_integer(value):
            raise self._refusal(f"{keyword} with an integer beyond 2^53", place)
        if keyword == "$ref":
            self.references[value] = None
            return self._root + value[1:]
        return value

    def _require(self, value: Any, kind: type, name: str, place: str) -> None:
        if not isinstance(value, kind):
            raise invalid(self._field, f"{place} should be {name}")

    def _refusal(self, rule: str, place: str) -> Exception:
        return unsupported(self._field, f"{rule} (at {place}) cannot be enforced; remove it")


def _is_note(keyword: str, value: Any, place: str) -> bool:
    if keyword == "$id":  # any other would change what references mean
        return place == "#" or str(value).startswith("#")
    if keyword == "uniqueItems":
        return value is False
    return keyword in _NOTES or (keyword.startswith("x-") and keyword != "x-guidance")


def _with_prefix_items(schema: dict[str, Any]) -> dict[str, Any]:
    """Drafts before 2020 write a tuple in another way."""
    if not isinstance(schema.get("items"), list) or "prefixItems" in schema:
        return schema
    names = {"items": "prefixItems", "additionalItems": "items"}
    return {names.get(keyword, keyword): value for keyword, value in schema.items()}


def _holds_huge_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_huge_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > 2**53
