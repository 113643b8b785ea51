"""Holds a run's results against a sheet of expected answers."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from itertools import groupby
from pathlib import Path
from typing import Any

from haloq.api.documents.encodings import tidy
from haloq.api.sources.layout import EVIDENCE_KINDS
from haloq.api.sources.outputs.delimited import unguarded
from haloq.api.sources.sheet import cell_text, parse_answer
from haloq.api.sources.tables.records import column_key
from haloq.api.sources.tables.table_file import SUFFIXES, TableFile, TableOptions
from haloq.api.wire.answer_fields import WHOLE_ANSWER
from haloq.api.wire.errors import HaloqError
from haloq.api.wire.results import Result
from haloq.api.wire.source import UnreadableSourceError

_KEYS = ("file", "row", "custom_id")
_NO_ANSWERS = {*_KEYS, "status", "notes"}
_VERDICTS = {"true": True, "yes": True, "false": False, "no": False}
_NUMBER_STYLES = [
    (re.compile(r"[-+]?(0|[1-9]\d*+|[1-9]\d{0,2}(?:[,' ]\d{3})++)(\.\d++)?(e[-+]?\d{1,3})?"), ",' ", "."),
    (re.compile(r"[-+]?(0|[1-9]\d*+|[1-9]\d{0,2}(?:[.' ]\d{3})++)(,\d++)?"), ".' ", ","),
]
_CURRENCY = re.compile(r" ?[$€£¥₹] ?")
_DATE_STYLES = (
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%d.%m.%Y",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d %B %Y",
    "%d %b %Y",
    "%B %d, %Y",
)
_log = logging.getLogger(__name__)

Cells = dict[str, str]  # by `column_key`


@dataclass(frozen=True)
class Difference:
    key: str
    field: str
    expected: str
    answer: str
    status: str


@dataclass
class Grades:
    rows: int = 0  # that both files have
    right: dict[str, int] = field(default_factory=dict)  # by field
    differences: list[Difference] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # expected rows that the results lack


def grade(results: Path, expected: Path, key: str | None = None, encoding: str | None = None) -> Grades:
    """Only the expected answers are held in memory."""
    known = {name for row in _result_rows(results) for name in row}
    sheet = TableFile(expected, known, TableOptions(encoding))
    names = {column_key(name): name for name in sheet.columns}
    usual = [name for name in map(column_key, _KEYS) if name in names and name in known]
    by = column_key(key) if key else next(iter([*usual, *names]))
    if by not in names or by not in known:
        raise HaloqError(
            f"{expected} and {results} do not share the column {key or by!r}: name one with --key"
        )
    answers = [name for name in names if name != by and not _is_no_answer(name, known)]
    if unknown := [names[name] for name in answers if name not in known]:
        _log.warning("%s has no column %s, so that is not graded", results, ", ".join(map(repr, unknown)))
    if not (answers := [name for name in answers if name in known]):
        raise HaloqError(
            f"{expected} names no column of {results}, which has {', '.join(sorted(known))[:500]}"
        )
    waiting: dict[str, Cells] = {}
    for line, row in _table_rows(expected, sheet):
        if waiting.setdefault(_name(row[by]), row) is not row:
            raise HaloqError(f"{expected}, line {line}: {row[by]!r} has an earlier row too")
    grades = Grades(right={names[name]: 0 for name in answers})
    for row in _result_rows(results):
        if wanted := waiting.pop(_name(row.get(by, "")), None):
            grades.rows += 1
            for name in answers:
                answer, status = row.get(name, ""), row.get("status", "")
                if is_same(wanted[name], answer) and (answer or status in ("", "ok", "flagged")):
                    grades.right[names[name]] += 1
                else:
                    grades.differences.append(
                        Difference(wanted[by], names[name], wanted[name], answer, status)
                    )
    grades.missing = [row[by] for row in waiting.values()]
    if not grades.rows:
        raise HaloqError(f"no {names[by]} of {expected} is in {results}: name another column with --key")
    return grades


def is_same(expected: str, answer: str) -> bool:
    """Whatever the case, the spaces, a final stop, and the way in which a number or date is written."""
    one, other = (" ".join(tidy(text).casefold().split()).removesuffix(".") for text in (expected, answer))
    if bool(_CURRENCY.search(one)) != bool(_CURRENCY.search(other)):  # a cell's format, beside a plain number
        amounts = [_CURRENCY.sub("", text) for text in (one, other)]
        one, other = amounts if all(map(_meanings, amounts)) else (one, other)
    # A JSON number has one meaning, and a person's 1.234 may have two.
    return one == other or bool(set(_meanings(one)).intersection(_meanings(other)[:1]))


def _meanings(text: str) -> list[Any]:
    if text in _VERDICTS:
        return [("verdict", _VERDICTS[text])]
    numbers = [
        Decimal(text.translate(str.maketrans(point, ".", groups)))
        for style, groups, point in _NUMBER_STYLES
        if style.fullmatch(text)
    ]
    days = set()
    for date_style in _DATE_STYLES if len(text) < 30 else ():
        with suppress(ValueError):
            days.add(datetime.strptime(text, date_style))
    return [*numbers, *(days if len(days) == 1 else ())]


def _is_no_answer(name: str, known: set[str]) -> bool:
    """The expected answers may be a corrected copy of some results."""
    stem, _, last = name.rpartition(".")
    return name in map(column_key, _NO_ANSWERS) or (last in EVIDENCE_KINDS and stem in known)


def _name(key: str) -> str:
    return tidy(key).replace("\\", "/")


def _result_rows(path: Path) -> Iterator[Cells]:
    if path.suffix.lower() in SUFFIXES:
        yield from (row for _, row in _table_rows(path, TableFile(path, _KEYS, TableOptions("utf-8"))))
        return
    for _, lines in groupby(_jsonl_answers(path), lambda line: line[0]):
        row: Cells = {}
        for _, cells in lines:
            row |= cells | ({"status": row["status"]} if row.get("status", "ok") != "ok" else {})
        yield row


def _table_rows(path: Path, table: TableFile) -> Iterator[tuple[int, Cells]]:
    names = list(map(column_key, table.columns))
    for record in table:
        if record.problem:
            raise HaloqError(f"{path}, line {record.line}: {record.problem}")
        yield record.line, dict(zip(names, map(unguarded, record.cells + [""] * len(names)), strict=False))


def _jsonl_answers(path: Path) -> Iterator[tuple[str, Cells]]:
    """Each line's key, and its cells as a sheet would name them."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for fields in map(json.loads, filter(str.strip, file)):
                source, response = fields.get("source", {}), fields["response"] or {}
                body = response["body"] if response.get("status_code") == 200 else None
                result, question = (
                    Result(fields["custom_id"], None, body),
                    source.get("question", WHOLE_ANSWER),
                )
                by = next((name for name in _KEYS if name in source), "custom_id")
                cells = {by: cell_text(source.get(by, result.custom_id)), **source.get("columns", {})}
                cells["status"] = "error" if body is None else "cut off" if result.cut_off else "ok"
                cells[question] = result.text or ""
                with suppress(ValueError, RecursionError):
                    for path_in_answer, text in _fields(parse_answer(result.text or ""), []):
                        cells[".".join([question, *path_in_answer])] = text
                        cells.setdefault(".".join(path_in_answer) or question, text)
                yield cells[by], {column_key(name): text for name, text in cells.items()}
    except OSError as error:
        raise UnreadableSourceError(path, error) from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise HaloqError(f"{path} holds no results: name the --output of a run") from None


def _fields(value: Any, path: list[str]) -> Iterator[tuple[list[str], str]]:
    yield path, cell_text(value)
    for name, item in value.items() if isinstance(value, dict) and len(path) < 3 else ():
        yield from _fields(item, [*path, name])
