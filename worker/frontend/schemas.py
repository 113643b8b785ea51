"""Passes on a JSON schema only if llguidance will enforce every rule in it.

llguidance ignores keywords that it does not know, or that an old `$schema` does not have, reads numbers as
doubles, lets unlisted keys repeat and takes some formats loosely. Each is closed or refused here.
"""

import difflib
import json
import re
from typing import Any
from urllib.parse import unquote

from haloq.api.wire.fields import invalid, unsupported
from haloq.worker.frontend.schema_dialects import FORMATS, LARGEST_INTEGER, MOST_UNIQUE_VALUES, in_plain_rules

MAX_SCHEMA_CHARACTERS = 250_000
MAX_SUBSCHEMAS = 5_000
# llguidance follows references by recursion, and overflows an 8 MiB stack at about 1,800 levels.
MAX_REFERENCED_LEVELS = 800
_MAX_PLACE_CHARACTERS = 4_000

_NOTES = {
    *("$comment", "$schema", "default", "deprecated", "description", "discriminator", "example", "examples"),
    *("readOnly", "title", "writeOnly", "$anchor", "externalDocs", "xml"),
    *("enumNames", "enumDescriptions", "errorMessage", "markdownDescription", "propertyOrdering"),
}
_ONE_SCHEMA = {"items", "additionalProperties"}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SCHEMA_MAPS = {"$defs", "definitions", "properties", "patternProperties"}
_VALUES = {
    *("$ref", "const", "enum", "type", "required", "minProperties", "maxProperties", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_UNENFORCED = {
    *("not", "if", "then", "else", "contains", "dependencies", "dependentRequired", "dependentSchemas"),
    *("uniqueItems", "propertyNames", "additionalItems", "unevaluatedItems", "unevaluatedProperties"),
    *(
        "contentEncoding",
        "contentMediaType",
        "contentSchema",
        "nullable",
        "extends",
        "disallow",
        "divisibleBy",
    ),
}
_RULES = _ONE_SCHEMA | _SCHEMA_LISTS | _SCHEMA_MAPS | _VALUES
_SPELLINGS = [keyword.lower() for keyword in _RULES | _UNENFORCED]
# Other libraries' words for rules.
_MEANT_AS_RULE = re.compile(
    r"\$|x-guidance|min|max|format|regex|unique|allow|multiple|(choices|options|values|length|range|[gl][et])$"
)
_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")

_REMEDIES = {
    "uniqueItems": f"remove it, or give the items an enum of up to {MOST_UNIQUE_VALUES} values",
    "format": "remove it, or give a pattern in its place",
    "propertyNames": "give it only an enum, a pattern or lengths",
    "contentMediaType": "remove it, or describe the content by a schema of its own",
    **dict.fromkeys(
        ["not", "if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas", "contains"],
        "remove it, or list what is allowed with anyOf",
    ),
}


def enforceable(schema: dict[str, Any], field: str, root: str = "#") -> dict[str, Any]:
    """The schema's rules without its notes, for use at the place `root`. Raises `RequestError`."""
    if (size := len(json.dumps(schema, ensure_ascii=False))) > MAX_SCHEMA_CHARACTERS:
        raise invalid(field, f"the schema has {size} characters; the limit is {MAX_SCHEMA_CHARACTERS}")
    reader = _Reader(schema, field, root)
    rules: dict[str, Any] = reader.read(schema, "#")
    if not isinstance(rules, dict):
        raise invalid(field, "the keyword not (at #) allows no answer; remove it")
    for reference, place in reader.references.items():
        if unquote(reference) not in reader.levels:
            raise unsupported(
                field,
                f"$ref {reference[:80]!r} (at {place[:200]}) must point to a schema within this one; "
                "put that under $defs, and refer to it as #/$defs/NAME",
            )
    if sum(reader.levels[unquote(reference)] for reference in reader.references) > MAX_REFERENCED_LEVELS:
        raise invalid(field, f"the targets of $ref are over {MAX_REFERENCED_LEVELS} levels deep, added up")
    reader.open_tagged_unions()
    return rules


def pointer_step(name: str) -> str:
    return name.replace("~", "~0").replace("/", "~1")


class _Reader:
    def __init__(self, schema: dict[str, Any], field: str, root: str) -> None:
        self._schema = schema
        self.levels: dict[str, int] = {}  # how deep the subschema at each place is
        self.references: dict[str, str] = {}  # with the first place of each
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
        schema = in_plain_rules(schema, self._schema) if isinstance(schema, dict) else schema
        rules = schema if isinstance(schema, bool) else self._read_rules(schema, place)
        self._open.pop()
        return rules

    def open_tagged_unions(self) -> None:
        """llguidance takes a `oneOf` only if it sees that no options overlap. Tags that are written do it."""
        for rules in self._rules.values():
            if not rules.get("oneOf") or "anyOf" in rules:
                continue
            options = list(map(self._followed, rules["oneOf"]))
            types = [str(option.get("type")).replace("integer", "number") for option in options]
            if len(set(types)) == len(types) and set(types) <= set(_TYPES):
                rules["anyOf"] = rules.pop("oneOf")
                continue
            tags = [self._tags(option) for option in options]
            for name in [name for name in tags[0] if all(name in others for others in tags)]:
                values = [value for each in tags for value in each[name]]
                if len(set(values)) == len(values):
                    rules["anyOf"] = rules.pop("oneOf")
                    rules["allOf"] = [*rules.get("allOf", []), {"required": [name]}]
                    break

    def _followed(self, option: Any) -> dict[str, Any]:
        if isinstance(option, dict) and "$ref" in option:
            option = self._rules.get("#" + unquote(option["$ref"].removeprefix(self._root)))
        return option if isinstance(option, dict) else {}

    def _tags(self, option: dict[str, Any], may_nest: bool = True) -> dict[str, list[Any]]:
        """The properties of an object that have a few possible values, with those."""
        if may_nest and (inner := option.get("oneOf") or option.get("anyOf")):
            tags = [self._tags(self._followed(each), may_nest=False) for each in inner]
            shared = [name for name in tags[0] if all(name in others for others in tags)]
            return {
                name: list(dict.fromkeys(value for each in tags for value in each[name])) for name in shared
            }
        if option.get("type") != "object":
            return {}
        values = {
            name: [rules["const"]] if "const" in rules else rules.get("enum")
            for name, rules in option.get("properties", {}).items()
            if isinstance(rules, dict)
        }
        return {
            name: each
            for name, each in values.items()
            if isinstance(each, list) and not any(isinstance(value, dict | list) for value in each)
        }

    def _read_rules(self, schema: Any, place: str) -> dict[str, Any]:
        if not isinstance(schema, dict):
            raise invalid(self._field, f"{place} should be a schema: an object, true or false")
        rules = {
            keyword: self._read_rule(keyword, value, place)
            for keyword, value in schema.items()
            if not (_is_note(keyword, value, place) or _is_own_note(keyword, value, schema))
        }
        required = rules.get("required")
        least = rules.get("minProperties", 0)
        if isinstance(least, int | float) and least > max(1, len(required) if type(required) is list else 0):
            raise self._refusal("minProperties above the number of required properties", place)
        if extra := FORMATS.get(rules.get("format", "")):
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
            raise self._refusal(f"the keyword {keyword[:80]}", place, keyword)
        if keyword in ("$ref", "format"):
            self._require(value, str, "a string", here)
        if keyword == "format" and value not in FORMATS:
            raise self._refusal(f"the format {value[:80]}", place, keyword)
        if _holds_huge_integer(value):
            raise self._refusal(f"{keyword} with an integer beyond 2^53", place)
        if keyword == "$ref":
            self.references.setdefault(value, place)
            return self._root + value[1:]
        return value

    def _require(self, value: Any, kind: type, name: str, place: str) -> None:
        if not isinstance(value, kind):
            raise invalid(self._field, f"{place} should be {name}")

    def _refusal(self, rule: str, place: str, keyword: str = "") -> Exception:
        remedy = _REMEDIES.get(keyword, "remove it")
        return unsupported(self._field, f"{rule} (at {place}) cannot be enforced; {remedy}")


def _is_note(keyword: str, value: Any, place: str) -> bool:
    if keyword in ("$id", "id"):  # any other would change what references mean
        return place == "#" or str(value).startswith("#")
    if keyword in ("uniqueItems", "not"):
        return value is False
    return keyword in _NOTES or (keyword.startswith("x-") and keyword != "x-guidance")


def _is_own_note(keyword: str, value: Any, schema: dict[str, Any]) -> bool:
    """A keyword that JSON Schema lacks, such as `unit`, is a note unless it looks like a mistake."""
    if keyword == "id" or _MEANT_AS_RULE.match(keyword.lower()) or not schema.keys() & _RULES:
        return False
    if value in _TYPES or (isinstance(value, dict) and value.keys() & _RULES):  # a property out of its place
        return False
    return not difflib.get_close_matches(keyword.lower()[:80], _SPELLINGS, 1, 0.78)


def _holds_huge_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_huge_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > LARGEST_INTEGER
