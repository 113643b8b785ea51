"""Results as a CSV that a person can open: a row for each file or input row, a column for each answer."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from haloq.api.wire.results import Result

_MOST_LEVELS = 3  # objects nested deeper stay JSON in one cell
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?%?")
# Also after a semicolon or a tab, where a spreadsheet that expects another delimiter starts a cell.
_FORMULA = re.compile(r'^(?=[\s\x00-\x1f"]*[=+\-@\uff1d\uff0b\uff0d\uff20])|(?<=[;\t])(?="*[=+\-@])')

FieldPath = list[str]  # the keys that lead to a value in a JSON answer; none for the whole answer


@dataclass(frozen=True)
class Layout:
    """The columns of a source's results. The default suits JSONL."""

    key: str = "custom_id"
    columns: Sequence[str] = ()  # those of an input table
    answers: Mapping[str, Sequence[FieldPath]] = field(default_factory=lambda: {"answer": [[]]})

    @classmethod
    def of(cls, key: str, columns: Sequence[str], schemas: Mapping[str, dict[str, Any] | None]) -> "Layout":
        return cls(key, columns, {name: list(_paths(rules, rules, [])) for name, rules in schemas.items()})

    def header(self) -> list[str]:
        answers = [
            ".".join([name, *path] if len(self.answers) > 1 or not path else path)
            for name, paths in self.answers.items()
            for path in paths
        ]
        # Where names clash, haloq's own keep theirs, since scripts look for them.
        key, status, notes, *rest = distinct([self.key, "status", "notes", *self.columns, *answers])
        return [key, *rest, status, notes]


def distinct(names: Iterable[str]) -> list[str]:
    taken: dict[str, None] = {}
    for name in names:
        candidates = (name if number == 1 else f"{name} ({number})" for number in range(1, len(taken) + 2))
        taken[next(candidate for candidate in candidates if candidate not in taken)] = None
    return list(taken)


class Sheet:
    """Give it the results in input order. Each call returns the bytes that are ready."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._row: dict[str, Result] = {}  # by question
        # Without the mark, Excel assumes a code page.
        self._header = "\ufeff".encode() + _line(layout.header())

    def add(self, result: Result) -> bytes:
        earlier = next(iter(self._row.values()), None)
        ready = self.end() if earlier and self._key(earlier) != self._key(result) else b""
        self._row[(result.label or {}).get("question", "answer")] = result
        return ready + (self.end() if len(self._row) == len(self._layout.answers) else b"")

    def end(self) -> bytes:
        header, self._header = self._header, b""
        results, self._row = self._row, {}
        return header + (self._line(results) if results else b"")

    def _line(self, results: dict[str, Result]) -> bytes:
        first = next(iter(results.values()))
        label = first.label or {}
        cells = [self._key(first), *(label.get("columns", {}).get(name) for name in self._layout.columns)]
        remarks: dict[str, list[str]] = {note: [] for note in label.get("notes", [])}
        for name, paths in self._layout.answers.items():
            values, own_remarks = _answer_cells(results.get(name), paths)
            cells += values
            for remark in own_remarks:
                remarks.setdefault(remark, []).append(name)
        notes = [
            remark if len(names) in (0, len(self._layout.answers)) else f"{', '.join(names)}: {remark}"
            for remark, names in remarks.items()
        ]
        return _line([*cells, self._status(list(results.values())), "\n".join(notes)])

    def _key(self, result: Result) -> Any:
        return result.label[self._layout.key] if result.label else result.custom_id

    def _status(self, results: list[Result]) -> str:
        if any(result.failure for result in results):
            return "error"
        if any(result.cut_off for result in results):
            return "cut off"
        return "ok" if len(results) == len(self._layout.answers) else "unfinished"


def _paths(schema: Any, root: Any, path: FieldPath) -> Iterator[FieldPath]:
    reference = schema.get("$ref") if isinstance(schema, dict) else None
    if isinstance(reference, str) and reference.startswith("#/"):
        schema = root
        for step in reference.split("/")[1:]:
            schema = schema.get(step) if isinstance(schema, dict) else None
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if isinstance(properties, dict) and properties and len(path) < _MOST_LEVELS:
        for name, child in properties.items():
            yield from _paths(child, root, [*path, name])
    else:
        yield path


def _answer_cells(result: Result | None, paths: Sequence[FieldPath]) -> tuple[list[Any], list[str]]:
    """With remarks, which also take whatever has no column."""
    empty = [None] * len(paths)
    if result is None or result.body is None:
        return empty, [result.error_message or "" if result else "not answered yet"]
    remarks = []
    if split := result.body.get("split"):
        remarks.append(f"too long for the context, so answered in {split['parts']} parts and combined")
    if result.cut_off:
        remarks.append("cut off at the token limit")
    choices = result.body["choices"]
    if len(choices) > 1:
        remarks.append(f"the first of {len(choices)} answers: JSONL results have them all")
    if not paths[0]:
        return [(result.text or "").strip(" ") or choices[0].get("message", {}).get("tool_calls")], remarks
    try:
        # Numbers keep the spelling that the model gave them.
        answer = json.loads(result.text or "", parse_float=_Decimal)
    except (ValueError, RecursionError):
        return empty, [*remarks, f"the answer so far: {result.text}"]
    values = [_take(answer, path) for path in paths]
    return values, remarks + ([f"also in the answer: {_text(answer)}"] if answer else [])


class _Decimal(float):
    spelling: str

    def __new__(cls, spelling: str) -> "_Decimal":
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def _take(answer: Any, path: FieldPath) -> Any:
    """Removes the value, and any object that this leaves empty."""
    if not isinstance(answer, dict):
        return None
    key, *rest = path
    value = _take(answer.get(key), rest) if rest else answer.pop(key, None)
    if key in answer and answer[key] in ({}, None):
        del answer[key]
    return value


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, _Decimal):
        return value.spelling
    if isinstance(value, list) and all(isinstance(item, str) and ";" not in item for item in value):
        return "; ".join(value)
    return json.dumps(value, ensure_ascii=False)


def _line(values: Sequence[Any]) -> bytes:
    texts = (_text(value).replace("\0", "\ufffd") for value in values)
    line = io.StringIO()
    csv.writer(line).writerow(text if _NUMBER.fullmatch(text) else _FORMULA.sub("'", text) for text in texts)
    return line.getvalue().encode(errors="backslashreplace")
