"""A batch's results as the page shows them: a page of rows, and one row in full."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from haloq.api.http.page.result_index import Filter, ResultIndex
from haloq.api.sources.layout import Layout
from haloq.api.sources.sheet import Field, Row, Sheet
from haloq.api.store.batches import Batches
from haloq.api.wire.errors import NotFoundError
from haloq.api.wire.evidence import CONTEXT_CHARACTERS
from haloq.api.wire.flags import MEANINGS
from haloq.api.wire.status import Batch

Json = dict[str, Any]

PAGE_ROWS = 50
_MOST_FIELDS, _MOST_INPUTS = 100, 20
_CELL_CHARACTERS, _DETAIL_CHARACTERS = 200, 100_000
_KEPT_INDEXES = 8


def layout_of(batch: Batch) -> Layout:
    return Layout(**batch.origin.get("layout", {}))


class ResultTables:
    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self._indexes: OrderedDict[str, ResultIndex] = OrderedDict()
        self._lock = threading.Lock()

    def page(self, batch: Batch, wanted: Filter, number: int) -> Json:
        """Counted from 0. A number past the end gives the last."""
        index = self._index(batch)
        with index.lock:
            index.update(batch)
            matching, layout = index.rows(wanted), index.layout
            number = min(number, max(0, len(matching) - 1) // PAGE_ROWS)
            shown = [index.positions(row) for row in matching[number * PAGE_ROWS :][:PAGE_ROWS]]
            counts = {name: len(index.rows(name)) for name in get_args(Filter)}
            is_current, first_answer = index.is_current, index.first_answer
        fields = layout.fields()
        return {
            "key": layout.key,
            "fields": [field._asdict() for field in fields[:_MOST_FIELDS]],
            "inputs": layout.columns[:_MOST_INPUTS],
            "hidden_columns": len(fields[_MOST_FIELDS:]) + len(layout.columns[_MOST_INPUTS:]),
            "counts": counts,
            "is_current": is_current,
            "page": number,
            "page_rows": PAGE_ROWS,
            "rows": [_brief(at, row) for at, row in self._rows(batch, layout, shown, first_answer)],
        }

    def row(self, batch: Batch, position: int) -> Json:
        """The one whose results begin at `position`."""
        index = self._index(batch)
        with index.lock:
            layout, first_answer = index.layout, index.first_answer
        positions = list(range(position, min(position + len(layout.answers), batch.total)))
        for _, row in self._rows(batch, layout, [positions], first_answer):
            inputs = dict(zip(layout.columns, row.inputs, strict=True))
            return {
                "key": _short(row.key, _DETAIL_CHARACTERS),
                "status": row.status,
                "notes": [_short(note, _DETAIL_CHARACTERS) for note in row.notes],
                "inputs": [_short(text, _DETAIL_CHARACTERS) for text in row.inputs[:_MOST_INPUTS]],
                "fields": [_detail(field, inputs) for field in row.fields[:_MOST_FIELDS]],
            }
        raise NotFoundError("that row has no result now: it may be running again")

    def _index(self, batch: Batch) -> ResultIndex:
        with self._lock:
            index = self._indexes.pop(batch.id, None) or ResultIndex(self._batches, layout_of(batch))
            self._indexes[batch.id] = index
            if len(self._indexes) > _KEPT_INDEXES:
                self._indexes.popitem(last=False)
        return index

    def _rows(
        self, batch: Batch, layout: Layout, rows: Iterable[list[int]], first_answer: int | None
    ) -> Iterator[tuple[int, Row]]:
        def made_of(positions: list[int]) -> list[Row]:
            results = self._batches.results_at(batch, positions)
            return [row for _, result in results for row in sheet.add(result)] + sheet.end()

        sheet = Sheet(layout)
        made_of([] if first_answer is None else [first_answer])  # a row of another model says so
        for positions in rows:
            yield from ((positions[0], row) for row in made_of(positions)[:1])


def _brief(position: int, row: Row) -> Json:
    return {
        "position": position,
        "key": _short(row.key),
        "status": row.status,
        "note": _short("; ".join(row.notes)),
        "inputs": [_short(text) for text in row.inputs[:_MOST_INPUTS]],
        "fields": [
            {"text": _short(field.text), "confidence": _confidence(field), "is_flagged": bool(field.flags)}
            for field in row.fields[:_MOST_FIELDS]
        ],
    }


def _detail(field: Field, inputs: dict[str, str]) -> Json:
    evidence = field.evidence or {}
    quote, before, after = (evidence.get(name, "") for name in ("quote", "before", "after"))
    if quote and quote in (cell := inputs.get(evidence.get("column", ""), "")):
        before, _, after = cell.partition(quote)
    if len(before) >= CONTEXT_CHARACTERS:
        before = "…" + before[-CONTEXT_CHARACTERS:]
    if len(after) >= CONTEXT_CHARACTERS:
        after = after[:CONTEXT_CHARACTERS] + "…"
    return {
        "text": _short(field.text, _DETAIL_CHARACTERS),
        "confidence": _confidence(field),
        "flags": [MEANINGS.get(code, code) for code in field.flags],
        "has_evidence": field.evidence is not None,
        "before": before,
        "quote": quote,
        "after": after,
        **{name: evidence.get(name) for name in ("page", "attachment", "column", "note")},
    }


def _confidence(field: Field) -> float | None:
    return (field.evidence or {}).get("confidence")


def _short(text: str, characters: int = _CELL_CHARACTERS) -> str:
    return text if len(text) <= characters else text[:characters] + "…"
