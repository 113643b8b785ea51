"""Results as rows: one for each file or input row, with a cell for each answer."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from haloq.api.sources.layout import EVIDENCE_KINDS, Layout
from haloq.api.wire.answer_fields import WHOLE_ANSWER, FieldPath, Json, field_names
from haloq.api.wire.flags import WARNING
from haloq.api.wire.responses_output import as_completion
from haloq.api.wire.results import Result


@dataclass(frozen=True)
class Field:
    text: str  # empty for null, and for no answer
    evidence: Json | None = None  # as in the response
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Row:
    key: str
    inputs: list[str]  # as `Layout.columns`
    fields: list[Field]  # as `Layout.fields()`
    status: str
    notes: list[str]

    def cells(self, layout: Layout) -> list[str]:
        """As `layout.all_columns()`."""
        cells = [self.key, *self.inputs]
        for field in self.fields:
            cells.append(field.text)
            if layout.evidence:
                cells += [cell_text((field.evidence or {}).get(name)) for name in EVIDENCE_KINDS]
        return [*cells, self.status, "\n".join(self.notes)]


def rows_of(layout: Layout, results: Iterable[Result]) -> Iterator[Row]:
    sheet = Sheet(layout)
    for result in results:
        yield from sheet.add(result)
    yield from sheet.end()


class Sheet:
    """Give it the results in input order. Each call returns the rows that are ready."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._names = {question: field_names(paths) for question, paths in layout.answers.items()}
        self._row: dict[str, Result] = {}  # by question
        self._first_model: tuple[str, str] | None = None

    def add(self, result: Result) -> list[Row]:
        earlier = next(iter(self._row.values()), None)
        ready = self.end() if earlier and self._key(earlier) != self._key(result) else []
        label = result.label or {}
        self._row[label.get("question", WHOLE_ANSWER)] = result
        expected = len(self._layout.answers) - len(label.get("unchanged", ()))
        return ready + (self.end() if len(self._row) == expected else [])

    def end(self) -> list[Row]:
        results, self._row = self._row, {}
        return [self._make_row(results)] if results else []

    def _make_row(self, results: dict[str, Result]) -> Row:
        first = next(iter(results.values()))
        label = first.label or {}
        fields: list[Field] = []
        remarks: dict[str, list[str]] = {note: [] for note in label.get("notes", [])}
        unanswered = False
        for question, paths in self._layout.answers.items():
            result = results.get(question)
            own = [Field("")] * len(paths)
            if result and result.body:
                own, own_remarks = self._answer(question, result, as_completion(result.body))
            elif result and result.failure:
                own_remarks = [result.error_message or ""]
            elif question in label.get("unchanged", ()):
                own_remarks = ["unchanged, so its answer is in an earlier file"]
            else:
                own_remarks, unanswered = ["not answered yet"], True
            fields += own
            for remark in dict.fromkeys(own_remarks):
                remarks.setdefault(remark, []).append(question)
        notes = [
            remark if len(names) in (0, len(self._layout.answers)) else f"{', '.join(names)}: {remark}"
            for remark, names in remarks.items()
        ]
        inputs = [label.get("columns", {}).get(name, "") for name in self._layout.columns]
        status = _status(list(results.values()), unanswered)
        return Row(cell_text(self._key(first)), inputs, fields, status, notes)

    def _key(self, result: Result) -> Any:
        return result.label[self._layout.key] if result.label else result.custom_id

    def _answer(self, question: str, result: Result, body: Json) -> tuple[list[Field], list[str]]:
        """With remarks, which also take whatever has no column."""
        paths, names = self._layout.answers[question], self._names[question]
        remarks = [*_remarks(result, body), *self._other_model(body)]
        values: list[Any] = [None] * len(paths)
        if paths[0] or question in self._layout.answer_kinds or body.get("json_string"):
            try:
                answer = parse_answer(result.text or "")
            except (ValueError, RecursionError):
                remarks.append(f"the answer so far: {result.text}")
            else:
                values = [_take(answer, path) for path in paths] if paths[0] else [answer]
                remarks += [f"also in the answer: {cell_text(answer)}"] if paths[0] and answer else []
        else:
            message = body["choices"][0].get("message", {})
            values = [(result.text or "").strip(" ") or message.get("tool_calls")]
        evidence, flags = body.get("evidence", {}), result.flags
        fields = []
        for name, path, value in zip(names, paths, values, strict=True):
            own = (flag.code for flag in flags if not path or flag.field in (None, name))
            fields.append(Field(cell_text(value), evidence.get(name), tuple(own)))
        return fields, remarks

    def _other_model(self, body: Json) -> list[str]:
        """Rows are written as they come, so the first answer is the one that the others are held against."""
        model = (body.get("model", ""), body.get("system_fingerprint", ""))
        self._first_model = first = self._first_model or model
        if model[1] == first[1]:
            return []
        return [
            "answered by another model or build than the first row: {} ({}), not {} ({})".format(
                *model, *first
            )
        ]


def _status(results: list[Result], unanswered: bool) -> str:
    if any(result.failure for result in results):
        return "error"
    if any(result.cut_off for result in results):
        return "cut off"
    if unanswered:
        return "unfinished"
    return "flagged" if any(result.flags for result in results) else "ok"


def _remarks(result: Result, body: Json) -> Iterator[str]:
    if split := body.get("split"):
        yield f"too long for the context, so answered in {split['parts']} parts and combined"
    if result.cut_off:
        yield "cut off at the token limit"
    if len(body["choices"]) > 1:
        yield f"the first of {len(body['choices'])} answers: JSONL results have them all"
    yield from (str(flag) for flag in result.flags if flag.code != WARNING)
    yield from body.get("warnings", ())
    evidence = body.get("evidence", {})
    for note in dict.fromkeys(each["note"] for each in evidence.values() if each.get("note")):
        names = [name for name, each in evidence.items() if each.get("note") == note]
        yield note if len(names) == len(evidence) else f"{', '.join(names)}: {note}"


class _Number(str):
    """Keeps the spelling that the model gave it, however many digits that has."""


def parse_answer(text: str) -> Any:
    return json.loads(text, parse_float=_Number, parse_int=_Number)


def _take(answer: Any, path: FieldPath) -> Any:
    """Removes the value, and any object that this leaves empty."""
    if not isinstance(answer, dict):
        return None
    key, *rest = path
    value = _take(answer.get(key), rest) if rest else answer.pop(key, None)
    if key in answer and answer[key] in ({}, None):
        del answer[key]
    return value


def cell_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return str(value or "")
    if isinstance(value, list) and all(type(item) is str and ";" not in item for item in value):
        return "; ".join(value)
    try:
        return _json_text(value)
    except RecursionError:
        return "(nested too deeply for a cell: JSONL results have it)"


def _json_text(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_json_text(key)}: {_json_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_json_text, value)) + "]"
    return value if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False)
