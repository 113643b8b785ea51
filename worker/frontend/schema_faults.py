"""Finds the place in a schema that llguidance refused, since its own message names none."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

from haloq.api.wire.answer_fields import resolve
from haloq.worker.frontend.schemas import pointer_step

_MOST_TRIES = 200
_REMEDIES = {
    "oneOf": "use anyOf, or give each option a property with a const of its own",
    "regex": "write the pattern without look-around, back-references and word boundaries",
    "nsatisfiable": "no value meets its rules, so loosen one",
    "no text can go on": "let it end without referring to itself",
}


def explain(grammar: str, problem: str) -> str:
    remedy = next((remedy for sign, remedy in _REMEDIES.items() if sign in problem), "simplify it")
    for text in grammar.split("%json ")[1:]:
        try:
            rules = json.JSONDecoder().raw_decode(text)[0]
        except ValueError:
            continue  # those words stood within a text
        if place := _deepest_fault(rules, "nsatisfiable" in problem):
            return f"{problem} (at {place.replace('#/$defs/parameters', '#')[:200]}); {remedy}"
    return f"{problem}; {remedy}"


def _deepest_fault(rules: Any, is_unsatisfiable: bool) -> str | None:
    from llguidance import LLMatcher

    whole = json.dumps(rules).replace('"$ref": "#', '"$ref": "#/$defs/whole')
    tried: set[str] = set()

    def fails(place: str) -> bool:
        if place in tried or len(tried) == _MOST_TRIES:
            return False
        tried.add(place)
        reference = json.dumps("#/$defs/whole" + quote(place[1:], "/$"))
        part = f'{{"$ref": {reference}, "$defs": {{"whole": {whole}}}}}'
        problem = LLMatcher.validate_grammar(f"start: %json {part}")
        return bool(problem) and ("nsatisfiable" in problem) == is_unsatisfiable

    found, place = None, "#" if fails("#") else None
    while place:
        found, place = (
            place,
            next(filter(fails, _places_in(resolve(quote(place, "#/$"), rules), place)), None),
        )
    return found


def _places_in(schema: Any, place: str) -> Iterator[str]:
    for keyword, value in schema.items() if isinstance(schema, dict) else ():
        if keyword == "$ref":
            yield unquote(value)
        elif keyword in ("items", "additionalProperties"):
            yield f"{place}/{keyword}"
        elif keyword in ("allOf", "anyOf", "oneOf", "prefixItems"):
            yield from (f"{place}/{keyword}/{index}" for index in range(len(value)))
        elif keyword in ("properties", "patternProperties"):
            yield from (f"{place}/{keyword}/{pointer_step(name)}" for name in value)
