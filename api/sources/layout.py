"""The columns of a source's results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from haloq.api.wire.answer_fields import FieldPath, Json, distinct, field_paths, schemas_at

Kind = Literal["text", "integer", "number", "boolean", "date", "datetime"]
EVIDENCE_KINDS: dict[str, Kind] = {"quote": "text", "page": "integer", "confidence": "number"}

_KINDS_OF_VALUES = {bool: "boolean", int: "integer", float: "number", type(None): "null"}


class Column(NamedTuple):
    name: str
    kind: Kind


@dataclass(frozen=True)
class Layout:
    """The default suits JSONL. Batches and schedules store it, so a new attribute needs a default."""

    key: str = "custom_id"
    columns: Sequence[str] = ()  # those of an input table
    answers: Mapping[str, Sequence[FieldPath]] = field(default_factory=lambda: {"answer": [[]]})
    column_kinds: Sequence[Kind] = ()  # where the input table has types
    answer_kinds: Mapping[str, Sequence[Kind]] = field(default_factory=dict)  # of questions with a schema
    evidence: bool = False

    @classmethod
    def of(
        cls,
        key: str,
        columns: Sequence[str],
        schemas: Mapping[str, Json | None],
        column_kinds: Sequence[Kind] = (),
        evidence: bool = False,
    ) -> "Layout":
        answers = {name: field_paths(schema) for name, schema in schemas.items()}
        kinds = {
            name: [_kind(schemas_at(schema, path)) for path in answers[name]]
            for name, schema in schemas.items()
            if schema is not None
        }
        return cls(key, columns, answers, column_kinds, kinds, evidence)

    def fields(self) -> list[Column]:
        """One for each question or schema field, as it is named where no other column has that name."""
        return [
            Column(".".join([name, *path] if len(self.answers) > 1 or not path else path), kind)
            for name, paths in self.answers.items()
            for path, kind in zip(paths, self.answer_kinds.get(name) or _texts(paths), strict=True)
        ]

    def all_columns(self) -> list[Column]:
        columns = [Column(self.key, "integer" if self.key == "row" else "text")]
        columns += [Column("status", "text"), Column("notes", "text")]
        columns += map(Column, self.columns, self.column_kinds or _texts(self.columns))
        for answer in self.fields():
            columns.append(answer)
            if self.evidence:
                columns += [Column(f"{answer.name}.{name}", kind) for name, kind in EVIDENCE_KINDS.items()]
        # Where names clash, haloq's own keep theirs, since scripts look for them.
        names = distinct(column.name for column in columns)
        key, status, notes, *rest = map(Column, names, (column.kind for column in columns))
        return [key, *rest, status, notes]

    def header(self) -> list[str]:
        return [column.name for column in self.all_columns()]


def _texts(items: Sequence[Any]) -> list[Kind]:
    return ["text"] * len(items)


def _kind(schemas: list[Json]) -> Kind:
    """Text, unless all values but null are of one other kind."""
    kinds: set[str] = set()
    for schema in schemas:
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(values, list):
            kinds.update(_KINDS_OF_VALUES.get(type(value), "text") for value in values)
        elif types := schema.get("type"):
            for name in types if isinstance(types, list) else [types]:
                kinds.add("date" if (name, schema.get("format")) == ("string", "date") else str(name))
    return common_kind(kinds - {"null"})


def common_kind(kinds: set[str]) -> Kind:
    families: list[tuple[Kind, set[str]]] = [
        ("integer", {"integer"}),
        ("number", {"integer", "number"}),
        ("boolean", {"boolean"}),
        ("date", {"date"}),
        ("datetime", {"date", "datetime"}),
    ]
    return next((kind for kind, members in families if kinds and kinds <= members), "text")
