"""The fields of a JSON answer, as its schema lays them out. Each gets a column, and its own evidence."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any
from urllib.parse import unquote

MAX_FIELDS = 2000  # an answer with more stays JSON in one cell
WHOLE_ANSWER = "answer"
_MOST_LEVELS = 3  # so do objects that are nested deeper

Json = dict[str, Any]
FieldPath = list[str]  # the keys that lead to a value in a JSON answer; none for the whole answer


def field_paths(schema: Json | None) -> list[FieldPath]:
    paths = list(islice(_paths(schema, schema, []), MAX_FIELDS + 1))
    return paths if len(paths) <= MAX_FIELDS else [[]]


def field_names(paths: Iterable[FieldPath]) -> list[str]:
    return distinct(".".join(path) or WHOLE_ANSWER for path in paths)


def distinct(names: Iterable[str]) -> list[str]:
    """A name that is taken gets a number. Case does not count, as it does not for most readers of a table."""
    taken: dict[str, str] = {}
    numbers: Counter[str] = Counter()
    for name in names:
        free = name
        while free.casefold() in taken:
            numbers[name.casefold()] += 1
            free = f"{name} ({numbers[name.casefold()] + 1})"
        taken[free.casefold()] = free
    return list(taken.values())


def schemas_at(root: Json | None, path: Sequence[str | int]) -> list[Json]:
    """Every schema that may apply to the value at `path`, through references and alternatives."""
    found = _expanded([root], root)
    for step in path:
        found = _expanded([_child(schema, step) for schema in found], root)
    return found


def resolve(reference: Any, root: Any) -> Any:
    """None for a reference that leads out of the schema, or nowhere."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    for step in unquote(reference).split("/")[1:]:
        if isinstance(root, list):
            root = {str(index): item for index, item in enumerate(root)}
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root


def _paths(schema: Any, root: Any, path: FieldPath) -> Iterator[FieldPath]:
    if isinstance(schema, dict) and schema.get("$ref", "#") != "#":
        schema = resolve(schema["$ref"], root)
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if isinstance(properties, dict) and properties and len(path) < _MOST_LEVELS:
        for name, child in properties.items():
            yield from _paths(child, root, [*path, name])
    else:
        yield path


def _expanded(schemas: list[Any], root: Json | None) -> list[Json]:
    found: dict[int, Json] = {}
    while schemas:
        if isinstance(schema := schemas.pop(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            schemas.append(resolve(schema.get("$ref"), root))
            for keyword in ("allOf", "anyOf", "oneOf"):
                schemas += schema[keyword] if isinstance(schema.get(keyword), list) else []
    return list(found.values())


def _child(schema: Json, step: str | int) -> Any:
    if isinstance(step, str):
        properties = schema.get("properties")
        named = isinstance(properties, dict) and step in properties
        return schema["properties"][step] if named else schema.get("additionalProperties")
    listed = schema.get("prefixItems", schema.get("items"))
    return listed[step] if isinstance(listed, list) and step < len(listed) else schema.get("items")
